"""Synthetic tasks that need a token from a set distance back. Every sequence is drawn afresh.

A sequence is a prompt, a gap and a part to answer, at a random place among dots. Only the answers are scored.
"""

from abc import abstractmethod
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ablate.data.sources import DataFiles, Source

IGNORE = -100  # a target that is not scored
Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets, each (sequences, positions)

# Printable bytes, so that a batch can be read.
_FILLER, _CUE = b".?"
_KEYS = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz!#$%&*+-/:;<=>@^_|~()[]{}", np.uint8)
_VALUES = np.frombuffer(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", np.uint8)


class Task(Source):
    """No answer is less than `distance` positions after the token that gives it away."""

    distance: int = Field(ge=1)
    symbols: int = Field(default=16, ge=2, le=len(_VALUES))

    @model_validator(mode="after")
    def _holds_nothing_out(self) -> Self:
        if self.val_fraction is not None:
            raise ValueError(f"data.val_fraction has no effect: data={self.kind} draws its validation set afresh.")
        return self

    def files(self) -> DataFiles:
        return DataFiles([], [])

    @abstractmethod
    def episode(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One episode's tokens, and where the answers are among them."""

    @property
    def length(self) -> int:
        """The least context that holds an episode."""
        tokens, _ = self.episode(np.random.default_rng(0))
        return len(tokens) - 1

    def batch(self, seed: int, sequences: int, seq_len: int) -> Batch:
        rng = np.random.default_rng(seed)
        tokens = np.full((sequences, seq_len + 1), _FILLER)
        targets = np.full((sequences, seq_len + 1), IGNORE)
        for row in range(sequences):
            episode, answers = self.episode(rng)
            start = rng.integers(seq_len + 2 - len(episode))
            tokens[row, start : start + len(episode)] = episode
            targets[row, start + answers] = episode[answers]
        return tokens[:, :-1], targets[:, 1:]


class Recall(Task, kind="recall"):
    """Keys with their values, and later each key again, in another order. Arora et al. 2023."""

    pairs: int = Field(default=4, ge=1, le=len(_KEYS))

    def episode(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        keys = rng.permutation(_KEYS[: max(self.symbols, self.pairs)])[: self.pairs]
        stated = np.stack([keys, rng.choice(_VALUES[: self.symbols], self.pairs)], axis=1)
        tokens = np.concatenate([stated.ravel(), np.full(self.distance - 1, _FILLER), rng.permutation(stated).ravel()])
        return tokens, np.arange(len(tokens) - stated.size + 1, len(tokens), 2)


class Copy(Task, kind="copy"):
    """Random symbols, and after a cue the same again. Jelassi et al. 2024."""

    span: int = Field(default=8, ge=1, le=2**20)

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.distance < self.span:
            raise ValueError(f"data.distance={self.distance} should be at least data.span={self.span}.")
        return self

    def episode(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        symbols = rng.choice(_VALUES[: self.symbols], self.span)
        tokens = np.concatenate([symbols, np.full(self.distance - self.span, _FILLER), [_CUE], symbols])
        return tokens, np.arange(len(tokens) - self.span, len(tokens))


class SelectiveCopy(Task, kind="selective_copy"):
    """Random symbols scattered among dots, and after a cue the same without the dots. Gu and Dao 2023."""

    span: int = Field(default=4, ge=1, le=2**20)
    spread: int = Field(default=12, ge=1, le=2**20)  # the places that they are scattered over

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        for key in ("distance", "spread"):
            if getattr(self, key) < self.span:
                raise ValueError(f"data.{key}={getattr(self, key)} should be at least data.span={self.span}.")
        return self

    def episode(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        symbols = rng.choice(_VALUES[: self.symbols], self.span)
        scattered = np.full(self.spread, _FILLER)
        scattered[np.sort(rng.permutation(self.spread)[: self.span])] = symbols
        tokens = np.concatenate([scattered, np.full(self.distance - self.span, _FILLER), [_CUE], symbols])
        return tokens, np.arange(len(tokens) - self.span, len(tokens))


class Hops(Task, kind="hops"):
    """Chains of keys that each end in a value, stated link by link. Later each key is asked for its chain's value,
    which is up to `hops` links away. After Sanford et al. 2024."""

    hops: int = Field(default=2, ge=1, le=len(_KEYS))
    chains: int = Field(default=3, ge=2, le=len(_KEYS))

    @model_validator(mode="after")
    def _has_enough_keys(self) -> Self:
        if self.chains * self.hops > len(_KEYS):
            raise ValueError(f"data.chains times data.hops should be at most {len(_KEYS)}, the number of keys.")
        return self

    def episode(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        links = self.chains * self.hops
        keys = rng.permutation(_KEYS[: max(self.symbols, links)])[:links].reshape(self.chains, self.hops)
        chains = np.column_stack([keys, rng.choice(_VALUES[: self.symbols], self.chains)])
        # The links nearest to the answers come first, so that every key is defined before it is used.
        stated = [rng.permutation(chains[:, hop : hop + 2]) for hop in reversed(range(self.hops))]
        asked = rng.permutation(np.concatenate([chains[:, [hop, -1]] for hop in range(self.hops)]))
        tokens = np.concatenate([np.ravel(stated), np.full(self.distance - 1, _FILLER), asked.ravel()])
        return tokens, np.arange(len(tokens) - asked.size + 1, len(tokens), 2)
