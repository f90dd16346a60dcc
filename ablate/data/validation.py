"""The scored part of a held-out text as one tokenizer reads it: its pieces, their blocks, and rows for a model.

A piece is as much of one document as one stretch scores. A stretch that begins inside a document is given the text
before it as context, which is not scored.
"""

import functools
import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ablate.data.codecs import Codec
from ablate.data.held_out import HeldOut, Part
from ablate.data.near_copies import Span, merged
from ablate.data.tasks import IGNORE
from ablate.store.scoring import SCORING, Losses, Scoring

UNSCORED = -1  # in the place of a piece's number

_MOST_BLOCKS = 32
_ENOUGH_DOCUMENTS = 8  # to estimate a variance from, counted as if all were of one size
_LEAST_CLEAN = 512
_LEAD = 32  # bytes before a cut, which may decide how the first word after it is tokenized
_MOST_BYTES_PER_TOKEN = 16
_GOLDEN = (math.sqrt(5) - 1) / 2


class Piece(NamedTuple):
    start: int
    stop: int
    tokens: int
    bytes: int  # 0 where they are not known


class Stretch(NamedTuple):
    start: int
    stop: int
    tokens: np.ndarray
    pieces: np.ndarray  # that each token is scored in


class Rows(NamedTuple):
    """Each is (rows, positions)."""

    inputs: np.ndarray
    targets: np.ndarray
    pieces: np.ndarray


class Validation:
    def __init__(self, held_out: HeldOut, codec: Codec | None, times: int = 1) -> None:
        """`times` multiplies the amount of text. Nothing is tokenized until it is needed."""
        self.held_out = held_out
        self.codec = codec
        self.times = times
        self._parts = held_out.stretches(times)
        self._rows: dict[int, Rows] = {}
        size = sum(part.stop - part.start for parts in self._parts for part in parts)
        copied = sum(part.stop - part.start for parts in self._parts for part in parts if part.is_copy)
        self.copied_share = copied / max(1, size)
        # Where all text is alike, as generated text is, there is nothing else to score.
        self.scores_copies = size - copied < min(_LEAST_CLEAN, size / 2)

    def more(self, times: int) -> "Validation":
        return self if times == self.times else Validation(self.held_out, self.codec, times)

    @functools.cached_property
    def hash(self) -> str:
        """Of the scored text and the version of the scoring, whatever the tokenizer."""
        hasher = hashlib.sha256(str(SCORING).encode())
        for part in (part for parts in self._parts for part in parts if self._is_scored(part)):
            ids = self.held_out.read(part.start, part.stop)
            hasher.update(len(ids).to_bytes(8) + (ids if self.held_out.is_text else ids.astype("<u4")).tobytes())
        return hasher.hexdigest()[:16]

    @property
    def stretches(self) -> list[Stretch]:
        return self._encoded[0]

    @property
    def pieces(self) -> list[Piece]:
        return self._encoded[1]

    @functools.cached_property
    def tokens(self) -> int:
        return sum(piece.tokens for piece in self.pieces)

    @functools.cached_property
    def bytes(self) -> int:
        return sum(piece.bytes for piece in self.pieces)

    def scored_tokens(self) -> np.ndarray:
        return np.concatenate([stretch.tokens[stretch.pieces != UNSCORED] for stretch in self.stretches])

    def context(self, place: int, tokens: int) -> np.ndarray:
        """So many tokens before a place, or as many as there are."""
        if not self.held_out.is_text:
            return self.held_out.read(place - tokens, place).astype(np.int64)
        assert self.codec is not None
        text = self.held_out.read(place - _LEAD - _MOST_BYTES_PER_TOKEN * tokens, place).tobytes()
        return self.codec.encode_excerpt(text)[-tokens:].astype(np.int64)

    def rows(self, seq_len: int) -> Rows:
        """Each scored token is a target once.

        The stretches start at evenly spread positions of their rows, so tokens have as much context as in training.
        """
        if seq_len not in self._rows:
            rows = [self._rows_of(run, index, seq_len) for index, run in enumerate(self._unbroken_runs())]
            self._rows[seq_len] = Rows(*map(np.concatenate, zip(*rows, strict=True)))
        return self._rows[seq_len]

    def nats_by_piece(self, pieces: np.ndarray, nats: np.ndarray) -> np.ndarray:
        """From the piece and the loss of each position of some rows."""
        is_scored = pieces != UNSCORED
        return np.bincount(pieces[is_scored], nats[is_scored], len(self.pieces)).astype(np.float64)

    def scored(self, name: str, source: str, nats: np.ndarray) -> tuple[Scoring, Losses]:
        """What a run keeps of its loss on each piece."""
        starts, stops, tokens, sizes = (list(column) for column in zip(*self.pieces, strict=True))
        documents, blocks = self._documents_and_blocks()
        losses = Losses(start=starts, stop=stops, document=documents, block=blocks, tokens=tokens, bytes=sizes)
        losses.set_nats(nats.tolist())
        scoring = Scoring.of(
            losses,
            name=name,
            source=source,
            text=self.more(1).hash,
            times=self.times,
            reach=self.held_out.reach(self.times),
            has_more=self.held_out.reach(self.times + 1) > self.held_out.reach(self.times),
            copied_share=self.copied_share,
            scores_copies=self.scores_copies,
        )
        return scoring, losses

    def _is_scored(self, part: Part) -> bool:
        return self.scores_copies or not part.is_copy

    @functools.cached_property
    def _encoded(self) -> tuple[list[Stretch], list[Piece]]:
        stretches: list[Stretch] = []
        pieces: list[Piece] = []
        for parts in self._parts:
            tokens, numbers = [], []
            for part in parts:
                tokens.append(self._tokens_of(part))
                numbers.append(np.full(len(tokens[-1]), UNSCORED))
                if self._is_scored(part):
                    for span, piece in self._pieces_of(part, tokens[-1]):
                        numbers[-1][span] = len(pieces)
                        pieces.append(piece)
            stretches.append(Stretch(parts[0].start, parts[-1].stop, np.concatenate(tokens), np.concatenate(numbers)))
        return stretches, pieces

    def _tokens_of(self, part: Part) -> np.ndarray:
        ids = self.held_out.read(part.start, part.stop)
        if not self.held_out.is_text:
            return ids.astype(np.int64)
        assert self.codec is not None
        lead = self.held_out.read(part.start - _LEAD, part.start).tobytes()
        return self.codec.encode_after(lead, ids.tobytes()).astype(np.int64)

    def _pieces_of(self, part: Part, tokens: np.ndarray) -> Iterator[tuple[slice, Piece]]:
        """Each with its place among the part's tokens. A separator is not scored."""
        ids = self.held_out.read(part.start, part.stop)
        in_tokens = _between(tokens, self.codec.separator if self.codec else None)
        for span, of_ids in zip(in_tokens, _between(ids, self.held_out.separator), strict=True):
            start, stop = part.start + of_ids.start, part.start + of_ids.stop
            if span.start < span.stop:
                yield span, Piece(start, stop, span.stop - span.start, self._bytes_in(start, stop))

    def _bytes_in(self, start: int, stop: int) -> int:
        if self.held_out.is_text:
            return stop - start
        return self.codec.count_scored_bytes(self.held_out.read(start - 1, stop).tolist()) if self.codec else 0

    def _unbroken_runs(self) -> list[list[Stretch]]:
        runs: list[list[Stretch]] = []
        for stretch in self.stretches:
            if runs and runs[-1][-1].stop == stretch.start:
                runs[-1].append(stretch)
            else:
                runs.append([stretch])
        return runs

    def _rows_of(self, run: list[Stretch], index: int, seq_len: int) -> Rows:
        context = self.context(run[0].start, 1 + int(index * _GOLDEN % 1 * seq_len))
        tokens = np.concatenate([context, *(stretch.tokens for stretch in run)])
        pieces = np.concatenate([np.full(len(context), UNSCORED), *(stretch.pieces for stretch in run)])
        padding = (0, -(len(tokens) - 1) % seq_len)
        inputs = np.pad(tokens[:-1], padding).reshape(-1, seq_len)
        targets = np.pad(tokens[1:], padding).reshape(-1, seq_len)
        pieces = np.pad(pieces[1:], padding, constant_values=UNSCORED).reshape(-1, seq_len)
        is_needed = (pieces != UNSCORED).any(axis=1)
        return Rows(inputs[is_needed], np.where(pieces == UNSCORED, IGNORE, targets)[is_needed], pieces[is_needed])

    def _documents_and_blocks(self) -> tuple[list[int], list[int]]:
        """Each piece's document and block. A block is of whole documents where there are enough of them."""
        is_new = [False]
        for last, piece in zip(self.pieces, self.pieces[1:], strict=False):
            is_new.append(self.held_out.starts_a_document_in(last.stop, piece.start))
        documents = np.cumsum(is_new)
        sizes = np.array([piece.stop - piece.start for piece in self.pieces], float)
        of_documents = np.bincount(documents, sizes)
        if of_documents.sum() ** 2 >= _ENOUGH_DOCUMENTS * (of_documents**2).sum():
            return documents.tolist(), _in_blocks(of_documents)[documents].tolist()
        return documents.tolist(), _in_blocks(sizes).tolist()


@functools.lru_cache(maxsize=16)
def validation_of(held_out: HeldOut, codec: Codec | None, also_left_out: tuple[Span, ...] = ()) -> Validation:
    """The same object for all the jobs that ask, so that the text is read and tokenized once."""
    return Validation(replace(held_out, copies=tuple(merged([*held_out.copies, *also_left_out]))), codec)


def _between(ids: np.ndarray, separator: int | None) -> list[slice]:
    separators = np.flatnonzero(ids == separator).tolist()
    starts = [0, *(place + 1 for place in separators)]
    return [slice(start, stop) for start, stop in zip(starts, [*separators, len(ids)], strict=True)]


def _in_blocks(sizes: np.ndarray) -> np.ndarray:
    """Each item's block. Neighbours may well be alike, so a block is a run of them, of about equal size."""
    if len(sizes) <= _MOST_BLOCKS:
        return np.arange(len(sizes))
    middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
    return np.asarray(np.unique((middles * _MOST_BLOCKS).astype(int), return_inverse=True)[1])
