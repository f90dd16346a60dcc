"""When a sweep with `seeds: auto` looks at its results, and how strict each look is. docs/method.md explains.

Neither depends on `max_seeds` or the budget, so raising those later leaves the looks so far as they were.
"""

import math

import numpy as np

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
