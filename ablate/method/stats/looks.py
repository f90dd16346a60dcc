"""When a sweep looks at its results, and how strict each look is. docs/method.md explains.

The looks depend neither on `max_seeds` nor on the budget, so raising those later leaves the looks so far as they were.
"""

import math

import numpy as np

from ablate.method.plan import Plan

_FIRST_LOOKS = (3, 5, 7, 10, 15, 20, 25, 30, 40)
_LATER_LOOKS = (50, 60, 80, 100, 150, 200, 300, 500, 750, 1000)
LOOKS = (*_FIRST_LOOKS, *_LATER_LOOKS)

_FIRST_LOOKS_SHARE = 0.92  # of the error rate; the later looks share the rest
# The first looks share most of their seeds, so together they err only as often as this many independent ones.
# It depends on the error rate. `python benchmarks/verdicts.py looks` simulates it, and these are rounded up.
_INDEPENDENT_LOOKS = {0.05: 5.8, 0.0125: 6.6, 0.003: 7.3, 0.0001: len(_FIRST_LOOKS)}
_OPENING_LOOK_COUNTS_AS = 0.8  # of those
# The opening look's share of the error rate, by the root mean square of its three differences, in margins.
_OPENING_SHARES = {1.0: 0.05, 2.0: 0.4, 10.0: 0.6}
USUAL_OPENING_SIZE = 1.3
_KEPT_FOR_MORE_SEEDS = 0.1  # of the error rate, by a fixed number of seeds


class Looks:
    def __init__(self, plan: Plan) -> None:
        self._sequential = plan.sequential
        self._fixed = [seeds for seeds in plan.earlier_seed_counts if seeds < plan.seed_count]
        if not plan.sequential:
            self._fixed.append(plan.seed_count)
        self._spent_elsewhere = int(plan.was_sequential and not plan.sequential)
        self.counts_tuning_seed = plan.counts_tuning_seed and not self._fixed
        self.seeds = list(self._fixed)
        if plan.sequential:
            planned = [*([LOOKS[0] - 1] if self.counts_tuning_seed else []), *looks_up_to(plan.seed_count)]
            self.seeds += [seeds for seeds in planned if seeds > max(self._fixed, default=0)]

    @property
    def is_the_only_one(self) -> bool:
        return not self._sequential and len(self._fixed) + self._spent_elsewhere == 1

    def level(self, seeds: int, alpha: float, opening_size: float = USUAL_OPENING_SIZE) -> float:
        """The two-sided level of a look, so that all looks together err at most `alpha`.

        If there is no effect, the size of the first three differences says nothing about their t statistic. So where
        they are large, the opening look may spend more.
        """
        if not self._sequential or seeds in self._fixed:
            place = self._spent_elsewhere + sum(look < seeds for look in self._fixed)
            return alpha * (_KEPT_FOR_MORE_SEEDS / (place * (place + 1)) if place else 1 - _KEPT_FOR_MORE_SEEDS)
        if self._fixed:
            return level_at(seeds, alpha * _KEPT_FOR_MORE_SEEDS / len(self._fixed))
        if seeds >= _LATER_LOOKS[0]:
            return level_at(seeds, alpha)
        opening_share = float(np.interp(opening_size, list(_OPENING_SHARES), list(_OPENING_SHARES.values())))
        if seeds <= self.seeds[0]:
            return alpha * opening_share
        others = _independent_looks(alpha) - (0 if self.counts_tuning_seed else _OPENING_LOOK_COUNTS_AS)
        return alpha * (_FIRST_LOOKS_SHARE - opening_share) / others

    def later_level(self, seeds: int, alpha: float, opening_size: float) -> float:
        """That of the look which more seeds would get."""
        return self.level(max(seeds, *self._fixed, 0) + 1, alpha, opening_size)


def level_at(seeds: int, alpha: float) -> float:
    """The level at this many seeds, if the first looks are equally strict. Between two looks it is the earlier's."""
    if seeds < _LATER_LOOKS[0]:
        return alpha * _FIRST_LOOKS_SHARE / _independent_looks(alpha)
    place = sum(look <= seeds for look in _LATER_LOOKS)
    return alpha * (1 - _FIRST_LOOKS_SHARE) / (place * (place + 1))


def _independent_looks(alpha: float) -> float:
    strictness = [-math.log(rate) for rate in _INDEPENDENT_LOOKS]
    return float(np.interp(-math.log(alpha), strictness, list(_INDEPENDENT_LOOKS.values())))


def looks_up_to(max_seeds: int) -> list[int]:
    return [seeds for seeds in LOOKS if seeds <= max_seeds]
