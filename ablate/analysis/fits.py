"""What an arm's tuning runs say: its best setting, and how far short of the true best a setting may fall."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

RATE = "optimizer.lr"
Setting = tuple[tuple[str, float], ...]  # a value for each key that is tuned
Edge = Literal["low", "high"]

# A setting is chosen before the noise is known, so that it follows from the arm's tuning runs alone.
USUAL_NOISE = 0.01  # nats per token
# The loss is no exact parabola. A run may miss the fitted curve by this share of its height above the best.
MISFIT = 0.15
USUAL_CURVATURE = 0.046  # nats per token, at an octave from the best rate: the median of the published arms


class Observation(NamedTuple):
    seed: int
    setting: Setting
    loss: float | None  # in nats per token; None: it diverged


class Shortfall(NamedTuple):
    """How far the loss is above the arm's true best, as far as the tuning runs can tell."""

    mean: float
    variance: float


class Fit(Protocol):
    @property
    def best(self) -> Setting | None:
        """The best setting, or None where every run diverged."""

    @property
    def edge(self) -> Edge | None:
        """Whether the best learning rate is the lowest or the highest that was tried."""

    @property
    def lowest_loss(self) -> float:
        """The fitted loss at `best`, on the first tuning seed."""

    def shortfall(self, used: Sequence[Setting], noise: float) -> Shortfall:
        """The mean shortfall of runs at these settings. `noise` is one run's, apart from what its seed shares."""


def edge_of(index: int, points: int) -> Edge | None:
    """Which end of a grid this point is on, if either."""
    if index == 0:
        return "low"
    return "high" if index == points - 1 else None


def at_rate(lr: float) -> Setting:
    return ((RATE, lr),)
