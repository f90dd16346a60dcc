"""An arm's loss against its learning rate."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from pydantic import BaseModel

from ablate.method.trials import Outcome, Outcomes
from ablate.method.tuning.fits import Edge


class Point(BaseModel):
    lr: float
    loss: float | None  # the mean of its runs; None: one diverged
    initial_loss: float | None
    runs: int = 1
    diverged: int = 0


class Tuning(BaseModel):
    points: Sequence[Point]  # by rising rate
    grid: list[float]  # the rates that all arms share, which the sensitivity is taken over
    complete: bool
    best: float | None  # the rate that is chosen, which may lie between the points
    edge: Edge | None
    sensitivity: float | None = None
    last_stable_rate: float | None = None  # with no divergence at it or below it
    first_unstable_rate: float | None = None
    setting: dict[str, float] = {}  # the latest value of each key that is tuned
    runs: int | None = None  # with those on later seeds, which `points` leaves out
    fitted: list[tuple[float, float]] = []  # the curve through the points near the best, as rates and losses

    def loss_at(self, lr: float | None) -> float | None:
        return next((point.loss for point in self.points if point.lr == lr), None)


def points_of(runs: Outcomes, rate_key: str) -> list[Point]:
    """A point for each rate at which all of these runs have their result, by rising rate."""
    by_rate = defaultdict(list)
    for trial, outcome in runs.items():
        by_rate[dict(trial.setting)[rate_key]].append(outcome)
    return [_point(lr, list(filter(None, by_rate[lr]))) for lr in sorted(by_rate) if all(by_rate[lr])]


def _point(lr: float, outcomes: Sequence[Outcome]) -> Point:
    losses = [outcome.loss * outcome.unit for outcome in outcomes if outcome.loss is not None]
    initial = [outcome.initial_loss * outcome.unit for outcome in outcomes if outcome.initial_loss is not None]
    diverged = len(outcomes) - len(losses)
    return Point(
        lr=lr,
        loss=None if diverged else statistics.mean(losses),
        initial_loss=statistics.mean(initial) if initial else None,
        runs=len(outcomes),
        diverged=diverged,
    )


def lowest(points: Sequence[Point]) -> Point | None:
    """None where a run diverged at every rate."""
    return min((point for point in points if point.loss is not None), key=lambda point: point.loss or 0, default=None)


def sensitivity(points: Sequence[Point]) -> float | None:
    """The mean over the grid of min(loss, loss at init), minus the best loss. Wortsman et al. 2023."""
    capped = [min(loss for loss in (point.loss, point.initial_loss, math.inf) if loss is not None) for point in points]
    if len(points) < 2 or math.inf in capped or lowest(points) is None:
        return None
    return statistics.mean(capped) - min(capped)
