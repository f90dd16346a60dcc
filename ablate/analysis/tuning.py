"""What a grid of learning rates says about one arm."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import BaseModel

from ablate.analysis.fits import Edge, edge_of
from ablate.records.run import RunRecord


class Point(BaseModel):
    lr: float
    loss: float | None  # None: a run diverged
    initial_loss: float | None
    runs: int = 1
    diverged: int = 0
    max_attention_logit: float | None = None


class Tuning(BaseModel):
    points: list[Point]  # by rising rate
    grid: list[float]  # the rates that all arms share, which the sensitivity is taken over
    complete: bool
    best: float | None  # the rate that is chosen, which may lie between the points
    edge: Edge | None
    sensitivity: float | None = None
    finer_grid_gain: float | None = None
    last_stable_rate: float | None = None  # with no divergence at it or below it
    first_unstable_rate: float | None = None
    setting: dict[str, float] = {}  # the latest value of each key that is tuned
    runs: int | None = None  # with the refinements, which `points` leaves out
    fitted: list[tuple[float, float]] = []  # the curve through the points near the best, as rates and losses

    def loss_at(self, lr: float | None) -> float | None:
        return next((point.loss for point in self.points if point.lr == lr), None)


def tune(runs: Mapping[float, Sequence[RunRecord | None]], grid: Sequence[float], metric: str) -> Tuning:
    """`runs` are by rate, and None where one has not started. `grid` holds the rates that all arms share."""
    done = {lr: [run for run in group if run and run.done] for lr, group in sorted(runs.items())}
    points = [_point(lr, group, metric) for lr, group in done.items() if len(group) == len(runs[lr])]
    losses = [math.inf if point.loss is None else point.loss for point in points]
    if not points:
        return Tuning(points=[], grid=list(grid), complete=False, best=None, edge=None)
    index = int(np.argmin(losses))  # where all diverged this is the lowest rate, which is the way to go
    unstable = next((point.lr for point in points if point.loss is None), None)
    return Tuning(
        points=points,
        grid=list(grid),
        complete=len(points) == len(runs),
        best=None if points[index].loss is None else points[index].lr,
        edge=edge_of(index, len(points)),
        sensitivity=sensitivity([point for point in points if point.lr in grid]),
        finer_grid_gain=_parabola_gain(points[index - 1 : index + 2]) if index else None,
        last_stable_rate=max((point.lr for point in points if point.lr < (unstable or math.inf)), default=None),
        first_unstable_rate=unstable,
    )


def sensitivity(points: Sequence[Point]) -> float | None:
    """The mean over the grid of min(loss, loss at init), minus the best loss. Wortsman et al. 2023."""
    capped = [min(loss for loss in (point.loss, point.initial_loss, math.inf) if loss is not None) for point in points]
    if len(points) < 2 or math.inf in capped or all(point.loss is None for point in points):
        return None
    return statistics.mean(capped) - min(capped)


def _point(lr: float, runs: Sequence[RunRecord], metric: str) -> Point:
    losses = [getattr(run, metric) for run in runs]
    initial = [run.initial_loss * run.unit_of(metric) for run in runs if run.initial_loss is not None]
    return Point(
        lr=lr,
        loss=None if None in losses else statistics.mean(losses),
        initial_loss=statistics.mean(initial) if initial else None,
        runs=len(runs),
        diverged=sum(run.status == "diverged" for run in runs),
        max_attention_logit=max(filter(None, (run.measures.get("max_attention_logit") for run in runs)), default=None),
    )


def _parabola_gain(three: Sequence[Point]) -> float | None:
    """How far below the best point a parabola in log rate through it and its neighbours dips, down to a loss of 0."""
    losses = [point.loss for point in three if point.loss is not None]
    if len(losses) < 3:
        return None
    a, b, c = np.polyfit(np.log([point.lr for point in three]), losses, 2)
    return max(0.0, losses[1] - max(0.0, float(c - b * b / (4 * a)))) if a > 0 else 0.0
