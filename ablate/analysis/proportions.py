"""Intervals for all-or-nothing outcomes, which never leave the possible range."""

import math

import numpy as np
from scipy import special

_LEAST_GAP = 0.25  # between the runs that have learned a task and those that have not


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


def rate_in_words(hits: int, runs: int) -> str:
    low, high = share_interval(hits, runs)
    return f"{_percent(hits / runs)}, interval {_percent(low)} to {_percent(high)}"


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else "100%"
