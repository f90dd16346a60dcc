"""Timing training steps fairly: warmed up, and interleaved so that a busy moment hits every contender."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter

import torch

_WARMUP_STEPS = 3


@dataclass
class Contender:
    name: str
    step: Callable[[], object]
    device: torch.device
    tokens_per_step: int
    first_step_s: float = 0.0
    samples: list[float] = field(default_factory=list)  # seconds per step, one for each round

    def __post_init__(self) -> None:
        self.first_step_s = self.time(1)
        self._rough_s = self.time(_WARMUP_STEPS - 1)

    def sample(self, seconds: float) -> None:
        self.samples.append(self.time(max(1, round(seconds / self._rough_s))))

    def time(self, steps: int) -> float:
        self._wait()
        began = perf_counter()
        for _ in range(steps):
            self.step()
        self._wait()
        return (perf_counter() - began) / steps

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens_per_step / statistics.median(self.samples)


def race(contenders: Sequence[Contender], seconds: float, rounds: int = 7) -> None:
    """About `seconds` for each contender. Earlier samples are dropped."""
    for contender in contenders:
        contender.samples = []
    for _ in range(rounds):
        for contender in contenders:
            contender.sample(seconds / rounds)


def speed_ratio(contender: Contender, reference: Contender) -> float:
    """The median over the rounds of one race."""
    rounds = zip(contender.samples, reference.samples, strict=True)
    return statistics.median(theirs / ours for ours, theirs in rounds)
