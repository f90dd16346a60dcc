"""Critical values, power and exact intervals, and how strict each look of `seeds: auto` is. docs/method.md explains.

The looks depend neither on `max_seeds` nor on the budget, so raising those later leaves the looks so far as they were.
"""

import math

import numpy as np
from scipy import special

ALPHA = 0.05
MOST_SEEDS_WORTH_NAMING = 200
_POWER = 0.8
_LEAST_GAP = 0.25  # between the runs that have learned a task and those that have not


def critical_t(level: float, degrees: int) -> float:
    return float(special.stdtrit(degrees, 1 - level / 2))


def smallest_effect(level: float, seeds: int) -> float:
    """The effect that this many seeds find four times in five, in standard deviations of a paired difference."""
    return float(special.nctdtrinc(seeds - 1, 1 - _POWER, critical_t(level, seeds - 1))) / math.sqrt(seeds)


def seeds_to_settle(mean: float, sd: float, margin: float, level: float) -> int | None:
    """The seeds that would give a verdict four times in five if the difference is what it seems. None: very many."""
    distance = max(abs(mean), margin - abs(mean))  # to zero for a winner, or to the margin for `equivalent`
    if not distance:
        return None
    critical = -float(special.ndtri(level / 2))
    power = float(special.ndtri(_POWER))
    # Guenther's approximation to the t test's sample size.
    needed = ((critical + power) * sd / distance) ** 2 + critical**2 / 2
    return math.ceil(needed) if needed <= MOST_SEEDS_WORTH_NAMING else None


def share_interval(hits: float, runs: int, level: float = 0.05) -> tuple[float, float]:
    """Clopper and Pearson's exact interval for a share."""
    low = float(special.betaincinv(hits, runs - hits + 1, level / 2)) if hits > 0 else 0.0
    high = float(special.betaincinv(hits + 1, runs - hits, 1 - level / 2)) if hits < runs else 1.0
    return low, high


def difference_interval(ours: float, theirs: float, runs: int, level: float) -> tuple[float, float]:
    """The interval of one share minus another. It combines the intervals of the two (Zou and Donner 2008).

    It takes the arms as independent. Sharing seeds makes them more alike, which only makes it safer.
    """
    (our_low, our_high), (their_low, their_high) = (share_interval(hits, runs, level) for hits in (ours, theirs))
    our_share, their_share = ours / runs, theirs / runs
    below = math.hypot(our_share - our_low, their_high - their_share)
    above = math.hypot(our_high - our_share, their_share - their_low)
    return our_share - their_share - below, our_share - their_share + above


def fisher_p(ours: int, theirs: int, runs: int) -> float:
    """Fisher's exact test, two-sided, for two arms of this many runs each."""
    hits = ours + theirs
    as_extreme = sum(math.comb(runs, count) * math.comb(runs, hits - count) for count in range(min(ours, theirs) + 1))
    return min(1.0, 2 * as_extreme / math.comb(2 * runs, hits))


def all_or_nothing_threshold(shares: np.ndarray) -> float | None:
    """Where runs fall into two groups that are far apart, a value between the groups."""
    ordered = np.sort(shares, axis=None)
    gaps = np.diff(ordered)
    at = int(gaps.argmax())
    widest_group = max(ordered[at] - ordered[0], ordered[-1] - ordered[at + 1])
    if gaps[at] < max(_LEAST_GAP, widest_group):
        return None
    return float(ordered[at] + gaps[at] / 2)


_FIRST_LOOKS = (3, 5, 7, 10, 15, 20, 25, 30, 40)
_LATER_LOOKS = (50, 60, 80, 100, 150, 200, 300, 500, 750, 1000)
LOOKS = (*_FIRST_LOOKS, *_LATER_LOOKS)
REFINE_AFTER = (10, 25, 50, 100, 300)  # seeds, after which each arm's tuning gets more runs

_FIRST_LOOKS_SHARE = 0.92  # of the error rate; the later looks share the rest
# The first looks share most of their seeds, so together they err only as often as this many independent ones.
# It depends on the error rate. `python benchmarks/verdicts.py looks` simulates it, and these are rounded up.
_INDEPENDENT_LOOKS = {0.05: 5.8, 0.0125: 6.6, 0.003: 7.3, 0.0001: len(_FIRST_LOOKS)}


def level_at(seeds: int, alpha: float) -> float:
    """The two-sided level of the look at this many seeds, so that all looks together err at most `alpha`."""
    if seeds in _FIRST_LOOKS:
        strictness = [-math.log(rate) for rate in _INDEPENDENT_LOOKS]
        independent = float(np.interp(-math.log(alpha), strictness, list(_INDEPENDENT_LOOKS.values())))
        return alpha * _FIRST_LOOKS_SHARE / independent
    place = 1 + _LATER_LOOKS.index(seeds)
    return alpha * (1 - _FIRST_LOOKS_SHARE) / (place * (place + 1))


def looks_up_to(max_seeds: int) -> list[int]:
    return [seeds for seeds in LOOKS if seeds <= max_seeds]


def refinements_before(seeds: int) -> int:
    """How often the tuning has been refined by the time that this many seeds are trained."""
    return sum(after < seeds for after in REFINE_AFTER)
