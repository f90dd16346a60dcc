"""The compute at which the baseline would reach an arm's loss, with its interval. docs/scaling.md explains.

The baseline's loss at any compute is a weighted sum of its losses at the nearest rungs. So "the arm is as good
as the baseline at this compute" is a paired t test, and the interval is every compute that passes it (Fieller
1954). Shapes: G candidate computes, R rungs, S seeds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from ablate.method.findings import ReasonKind
from ablate.method.stats.intervals import critical_t

MOST_EXTRAPOLATION = 2  # past the baseline's least and greatest compute
_MOST_FOR_AN_END = 4  # of the interval
# The curve is a parabola in compute^-exponent, which follows power laws of other exponents closely.
_EXPONENT = 0.25
_EXPONENTS_OF_TWO_RUNGS = (0.0, 0.6)  # which cannot show how the curve bends, so the interval covers both


class NoInversion(Exception):
    """The curve cannot be inverted."""

    def __init__(self, kind: ReasonKind) -> None:
        self.kind = kind


@dataclass(frozen=True)
class Inversion:
    """A compute and its interval, in the log of FLOPs. An end is None where the interval goes on past the data."""

    estimate: float
    low: float | None
    high: float | None
    by_seed: np.ndarray  # each seed's own estimate, to first order


@dataclass(frozen=True)
class _Test:
    """Whether the arm is as good as the baseline at each candidate compute."""

    level: float
    tuning_error: float
    differences: np.ndarray

    def gap_and_half_width(self, gaps_GS: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        seeds = gaps_GS.shape[1]
        if len(self.differences) <= seeds:
            gap_G = gaps_GS.mean(1)
            of_seeds_G = self._half_width(gaps_GS)
        else:
            # A gap is the arm's difference from its own baseline, plus a step along the curve, which has fewer seeds.
            # The baseline's noise enters the two with opposite signs, so taking them as independent is safe.
            steps_GS = gaps_GS - self.differences[:seeds]
            gap_G = steps_GS.mean(1) + self.differences.mean()
            of_seeds_G = np.hypot(self._half_width(steps_GS), self._half_width(self.differences))
        return gap_G, np.hypot(of_seeds_G, special.ndtri(self.level / 2) * self.tuning_error)

    def _half_width(self, by_seed: np.ndarray) -> np.ndarray:
        seeds = by_seed.shape[-1]
        return np.asarray(critical_t(self.level, seeds - 1) * by_seed.std(-1, ddof=1) / math.sqrt(seeds))


def invert(
    flops: Sequence[float],
    baseline: Sequence[Sequence[float]],
    arm: Sequence[float],
    level: Callable[[int], float],
    tuning_error: float,
    differences: Sequence[float] = (),
) -> Inversion:
    """`baseline` has the losses of each rung by rising `flops`. `level` is the test's, for a number of seeds.

    `differences` are the arm's from its own baseline. Where they have more seeds than the curve, all of them count.
    """
    nearest = min(range(len(flops)), key=lambda rung: abs(np.mean(baseline[rung]) - np.mean(arm)))
    first = max(0, min(nearest - 1, len(flops) - 3))
    used = slice(first, first + 3)
    seeds = min(len(arm), *map(len, baseline[used]))
    if seeds < 2:
        raise NoInversion("one_seed_on_curve")
    losses_RS = np.array([of_rung[:seeds] for of_rung in baseline[used]])
    arm_S = np.array(arm[:seeds])
    if not (np.diff(losses_RS.mean(1)) < 0).all():
        raise NoInversion("curve_does_not_fall")
    places_R = np.log(np.array(flops[used], dtype=float))

    test = _Test(level(max(seeds, len(differences))), tuning_error, np.array(differences))

    def along(exponent: float) -> Inversion:
        return _along_one_curve(places_R, losses_RS, arm_S, exponent, test)

    found = along(_EXPONENT)
    beyond = max(math.log(flops[0]) - found.estimate, found.estimate - math.log(flops[-1]))
    if beyond > math.log(MOST_EXTRAPOLATION):
        raise NoInversion("far_below_curve" if found.estimate > math.log(flops[-1]) else "far_above_curve")
    if len(places_R) > 2:
        return found
    both = [found, *map(along, _EXPONENTS_OF_TWO_RUNGS)]
    lows = [inversion.low for inversion in both if inversion.low is not None]
    highs = [inversion.high for inversion in both if inversion.high is not None]
    low = min(lows) if len(lows) == len(both) else None
    high = max(highs) if len(highs) == len(both) else None
    return Inversion(found.estimate, low, high, found.by_seed)


def _along_one_curve(
    places_R: np.ndarray, losses_RS: np.ndarray, arm_S: np.ndarray, exponent: float, test: _Test
) -> Inversion:
    reach = math.log(_MOST_FOR_AN_END)
    places_G = np.linspace(places_R[0] - reach, places_R[-1] + reach, 1201)
    gaps_GS = arm_S - _weights(places_G - places_R[0], places_R - places_R[0], exponent) @ losses_RS
    # A parabola turns round somewhere. Only the stretch on which the baseline improves is of use.
    middle = len(places_G) // 2
    turns = np.flatnonzero(np.diff(gaps_GS.mean(1)) <= 0)
    kept = slice(turns[turns < middle].max(initial=-1) + 1, turns[turns >= middle].min(initial=len(places_G)) + 1)
    places_G, gaps_GS = places_G[kept], gaps_GS[kept]
    gap_G, half_G = test.gap_and_half_width(gaps_GS)
    if not gap_G[0] < 0 < gap_G[-1]:
        raise NoInversion("far_below_curve" if gap_G[-1] <= 0 else "far_above_curve")

    estimate = float(np.interp(0, gap_G, places_G))
    after = int(np.searchsorted(gap_G, 0))
    slope = (gap_G[after] - gap_G[after - 1]) / (places_G[1] - places_G[0])
    return Inversion(
        estimate,
        low=_first_rejected(places_G[after::-1], (-gap_G - half_G)[after::-1]),
        high=_first_rejected(places_G[after - 1 :], (gap_G - half_G)[after - 1 :]),
        by_seed=estimate - (gaps_GS[after] - gap_G[after]) / slope,
    )


def _weights(places_G: np.ndarray, places_R: np.ndarray, exponent: float) -> np.ndarray:
    """The weights of the polynomial through the rungs, as (G, R)."""
    x_G, x_R = (special.boxcox(np.exp(places), -exponent) for places in (places_G, places_R))
    weights_GR: np.ndarray = np.vander(x_G, len(x_R)) @ np.linalg.inv(np.vander(x_R))
    return weights_GR


def _first_rejected(places: np.ndarray, excess: np.ndarray) -> float | None:
    """Going outward, where the gap first exceeds what chance explains."""
    if not (outside := np.flatnonzero(excess > 0)).size:
        return None
    pair = slice(outside[0] - 1, outside[0] + 1)
    return float(np.interp(0, excess[pair], places[pair]))
