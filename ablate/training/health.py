"""Telling from the step metrics that a run has diverged, or may be about to."""

import math
from collections.abc import Sequence

from ablate.records.run import Row

_SMOOTHING = 0.1
_SETTLING_STEPS = 5
_LOSS_RISE = 0.5  # nats of smoothed loss above its best
_GRADIENT_JUMP = 20  # times the smoothed gradient norm

# A run has had its chance to beat a unigram model after this many steps, whose rates add up to this much.
_ENOUGH_STEPS, _ENOUGH_RATE = 100, 0.05
_NO_BETTER = 0.99  # of the unigram's loss, which is itself an estimate


def has_diverged(row: Row) -> bool:
    """The gradients of a step that fp16's loss scale skipped say nothing."""
    keys = ("train/loss", "val/loss") if row.get("train/skipped") else ("train/loss", "train/grad_norm", "val/loss")
    watched = (row[key] for key in keys if key in row)
    return any(value is None or not math.isfinite(value) for value in watched)


def learned_nothing(history: Sequence[Row], unigram_loss: float | None) -> bool:
    """Whether a run that stayed finite ended no better than token frequencies, when it should have."""
    if unigram_loss is None or history[-1]["val/loss"] < _NO_BETTER * unigram_loss:
        return False
    return len(history) >= _ENOUGH_STEPS and sum(row["train/lr"] for row in history) >= _ENOUGH_RATE


class Watch:
    """Finds the first sign of divergence, so that the checkpoint before it can be kept."""

    def __init__(self) -> None:
        self.first_sign: int | None = None
        self._loss = self._gradient = 0.0
        self._best = math.inf

    def see(self, row: Row) -> None:
        if self.first_sign is None and (has_diverged(row) or self._looks_bad(row)):
            self.first_sign = row["step"]

    def _looks_bad(self, row: Row) -> bool:
        step, gradient = row["step"], self._gradient if row.get("train/skipped") else row["train/grad_norm"]
        jumped = gradient > _GRADIENT_JUMP * self._gradient > 0  # there is no mean yet if every step so far was skipped
        weight = max(_SMOOTHING, 1 / step)
        self._loss += weight * (row["train/loss"] - self._loss)
        self._gradient += weight * (gradient - self._gradient)
        self._best = min(self._best, self._loss)
        return bool(self._loss > self._best + _LOSS_RISE or (jumped and step > _SETTLING_STEPS))
