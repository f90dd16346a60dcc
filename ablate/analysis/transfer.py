"""Learning rates that one arm takes from another: up a ladder, or along the budgets of one trunk."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ablate.analysis.contrasts import Cell
from ablate.analysis.fits import RATE, USUAL_CURVATURE, Edge, Fit, Setting, Shortfall
from ablate.records.sweep_folder import Arm

MOST_SHIFT = 1.5  # of the best rate between two rungs, for the transfer to hold
# Distances are in the log of compute, and in units of the step from the smallest rung to the one that checks it.
_MOST_REACH = 4
_DRIFT = 0.25  # octaves: the SD by which the best rate is taken to wander in one such step


class Carry(NamedTuple):
    source: Cell  # the arm whose tuning runs chose the rate
    drift: float  # the mean square of the octaves by which its own best rate may lie elsewhere


@dataclass(frozen=True)
class CarriedFit:
    """Another arm's fit, made less sure by how far it has been carried."""

    fit: Fit
    drift: float

    @property
    def best(self) -> Setting | None:
        return self.fit.best

    @property
    def edge(self) -> Edge | None:
        return self.fit.edge

    @property
    def lowest_loss(self) -> float:
        return self.fit.lowest_loss

    def shortfall(self, used: Sequence[Setting], noise: float) -> Shortfall:
        """The mean and the variance of a parabola's rise, where its lowest point has moved by a normal step."""
        shortfall = self.fit.shortfall(used, noise)
        rise = USUAL_CURVATURE * self.drift
        return Shortfall(shortfall.mean + rise, shortfall.variance + 2 * rise**2 + 4 * rise * shortfall.mean)


def best_rate(fit: Fit | None) -> float | None:
    return dict(fit.best).get(RATE) if fit and fit.best else None


def has_held(lower: Fit | None, upper: Fit | None) -> bool:
    """Whether the best rate at one rung is near that of the rung below."""
    below, above = best_rate(lower), best_rate(upper)
    if not (lower and upper and below and above) or lower.edge or upper.edge:
        return False
    return abs(math.log(above / below)) < math.log(MOST_SHIFT)


def carry_to(cell: Cell, arms: Mapping[Cell, Arm], first_fit: Callable[[Cell], Fit | None]) -> Carry | None:
    """Where the arm's rate comes from, unless it has to find its own. `first_fit` is before any refinement."""
    search = arms[cell].search
    if search is None or search.source is None or search.takes_rate == "never":
        return None
    if search.takes_rate == "always":
        return Carry(search.source, 0.0)
    checked = arms[search.source]
    while checked.search and checked.search.takes_rate == "if_held" and checked.search.source:
        checked = arms[checked.search.source]
    assert checked.search is not None and checked.search.source is not None
    smallest = arms[checked.search.source]
    lower = first_fit(smallest.cell)
    upper = first_fit(checked.cell)
    if not has_held(lower, upper) or checked.flops <= smallest.flops:
        return None
    # A check over a short step says little about a long one, and a small shift adds up.
    reach = math.log(max(1, arms[cell].flops / checked.flops)) / math.log(checked.flops / smallest.flops)
    shift = reach * math.log2((best_rate(upper) or 1) / (best_rate(lower) or 1))
    if reach > _MOST_REACH or abs(shift) >= math.log2(MOST_SHIFT):
        return None
    return Carry(checked.cell, _DRIFT**2 * reach + shift**2)
