"""Training curves, reduced to a number of points that a plot can show."""

import math
from dataclasses import dataclass

import numpy as np

from ablate.records.measures import part_metrics
from ablate.records.run import Curve, Row
from ablate.records.store import Found

_POINTS = 100


@dataclass(frozen=True)
class Series:
    tokens: np.ndarray
    values: np.ndarray  # NaN from a divergence on

    def minus(self, other: "Series") -> "Series":
        """The difference, at the token counts that both have."""
        tokens, ours, theirs = np.intersect1d(self.tokens, other.tokens, return_indices=True)
        return Series(tokens, self.values[ours] - other.values[theirs])


@dataclass(frozen=True)
class Curves:
    train_loss: Series
    val_loss: Series
    grad_norm: Series
    peak_grad_norm: Series  # the mean of a stretch of steps would hide a spike
    diverged: bool
    is_whole: bool  # whether its metrics reach as far as its record
    max_logit: Series
    log_z: Series
    accuracy: Series
    evaluated: Curve | None  # by position or distance
    parts: dict[str, dict[int | None, Series]]  # what the parts report, by name and layer


def read_curves(run: Found, metric: str) -> Curves:
    folder, record = run
    rows = folder.metrics(quiet=True)
    tokens = _column(rows, "tokens")
    loss = _column(rows, "train/loss")
    norm = _column(rows, "train/grad_norm")
    # Stretches follow the planned length, so that they line up across runs that have come unequally far.
    starts = np.arange(0, len(rows), math.ceil(record.steps / _POINTS))
    sizes = np.diff(starts, append=len(rows))
    ends, unit = tokens[starts + sizes - 1], record.unit_of(metric)
    has_gradient = np.array([not row.get("train/skipped") for row in rows], dtype=bool)
    with np.errstate(invalid="ignore"):  # fp16's loss scale may have skipped a whole stretch
        mean_norm = np.add.reduceat(np.where(has_gradient, norm, 0), starts) / np.add.reduceat(has_gradient, starts)
    evaluated = [row for row in rows if "val/loss" in row]
    return Curves(
        train_loss=Series(ends, np.add.reduceat(loss, starts) / sizes * unit),
        val_loss=Series(_column(evaluated, "tokens"), _column(evaluated, "val/loss") * unit),
        grad_norm=Series(ends, mean_norm),
        peak_grad_norm=Series(ends, np.fmax.reduceat(norm, starts)),
        diverged=record.status == "diverged",
        is_whole=not record.done or len(rows) >= record.step,
        max_logit=_sparse(rows, "probe/max_logit"),
        log_z=_sparse(rows, "probe/log_z"),
        accuracy=_sparse(rows, "val/accuracy"),
        evaluated=folder.evaluations().curves.get("none"),
        parts={
            name: {layer: Series(ends, np.add.reduceat(values, starts) / sizes) for layer, values in layers.items()}
            for name, layers in part_metrics(rows).items()
        },
    )


def _sparse(rows: list[Row], key: str) -> Series:
    """The series of a key that only some steps have."""
    having = [row for row in rows if key in row]
    return Series(_column(having, "tokens"), _column(having, key))


def _column(rows: list[Row], key: str) -> np.ndarray:
    return np.array([row[key] for row in rows], dtype=float)
