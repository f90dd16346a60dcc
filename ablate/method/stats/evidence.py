"""A contrast's seeds as an estimate, whose interval holds the noise of the seeds and the error of tuning."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from ablate.method.findings import Reason
from ablate.method.plan import Cell, Metric
from ablate.method.stats import intervals
from ablate.method.trials import Outcome, Setting, Trial
from ablate.method.tuning.fits import Fit

_LEAST_SHARE_OF_NOISE = 0.25  # of a difference's variance, that is put down to each arm


@dataclass
class Evidence:
    """All that is known of one arm."""

    tried: dict[Trial, Outcome | None] = field(default_factory=dict)  # the runs that choose its setting
    fit: Fit | None = None
    setting: Setting = ()  # the latest that was chosen
    trials: list[Trial] = field(default_factory=list)  # those that it is judged on, in the order of its seeds
    outcomes: list[Outcome | None] = field(default_factory=list)  # one for each of `trials`
    obstacle: Reason | None = None  # why it has no difference to show
    objections: list[Reason] = field(default_factory=list)  # why its difference cannot carry a verdict

    def done(self, seeds: int | None = None) -> list[Outcome]:
        return [outcome for outcome in self.outcomes[:seeds] if outcome]

    @property
    def values(self) -> list[float | None]:
        return [outcome.value if outcome else None for outcome in self.outcomes]


class Estimate:
    """Seeds on which any of its arms diverged have no difference. The verdict says what they mean."""

    def __init__(
        self, weights: Mapping[Cell, float], cells: Mapping[Cell, Evidence], seeds: int, metric: Metric
    ) -> None:
        self.metric = metric
        self._seeds = seeds
        self._cells = [cells[cell] for cell in weights]
        self._weights = np.array(list(weights.values()))
        values = np.array([[outcome.value for outcome in cell.done(seeds)] for cell in self._cells], dtype=float)
        self.by_seed: np.ndarray = self._weights @ values
        self._values = values[:, ~np.isnan(self.by_seed)]
        self.differences: np.ndarray = self._weights @ self._values
        self.pairs = len(self.differences)
        self.mean = float(self.differences.mean()) if self.pairs else math.nan
        self.sd = float(self.differences.std(ddof=1)) if self.pairs > 1 else math.nan
        self._hits = self._as_hits() if self.pairs > 1 else None

    @property
    def is_all_or_nothing(self) -> bool:
        return self._hits is not None

    @property
    def varies_with_the_seed(self) -> bool:
        return bool(np.ptp(self._values, axis=1).any())

    @property
    def changes_the_loss(self) -> bool:
        """Whether the arms differ in their losses, which they may do while they tie in another metric."""
        losses = np.array([[outcome.loss for outcome in cell.done(self._seeds)] for cell in self._cells], dtype=float)
        return bool(np.nan_to_num(self._weights @ losses).any())

    def interval(self, level: float) -> tuple[float, float]:
        """Two-sided, at this level. Where the metric is a share, it stays within what is possible."""
        if self._hits:
            ours, theirs, worth = self._hits
            low, high = (worth * end for end in intervals.difference_interval(ours, theirs, self.pairs, level))
            low, high = min(low, self.mean), max(high, self.mean)
        else:
            of_seeds = intervals.critical_t(level, self.pairs - 1) * self.sd / math.sqrt(self.pairs)
            half = math.hypot(of_seeds, float(special.ndtri(level / 2)) * self.tuning_error)
            low, high = self.mean - half, self.mean + half
        most = float(self._weights.clip(min=0).sum()) if self.metric.is_share else math.inf
        return max(low, -most), min(high, most)

    @property
    def p_value(self) -> float:
        """Two-sided, and corrected neither for looks nor for comparisons."""
        if self._hits:
            ours, theirs, _ = self._hits
            return intervals.fisher_p(round(ours), round(theirs), self.pairs)
        error = math.hypot(self.sd / math.sqrt(self.pairs), self.tuning_error)
        return 2 * float(special.stdtr(self.pairs - 1, -abs(self.mean) / error)) if error else float(self.mean == 0)

    @functools.cached_property
    def tuning_error(self) -> float:
        """The root mean square of what the arms' shortfalls from their best settings add to the mean."""
        if not self.metric.is_loss:
            return 0.0  # the tuning runs say nothing of another metric
        bias = variance = 0.0
        for weight, cell, noise in zip(self._weights, self._cells, self._noises(), strict=True):
            if cell.fit:
                unit = cell.done(self._seeds)[0].unit
                used = [trial.setting for trial in cell.trials[: self._seeds]]
                shortfall = cell.fit.shortfall(used, noise / unit)
                bias += weight * unit * shortfall.mean
                variance += (weight * unit) ** 2 * shortfall.variance
        return math.sqrt(bias**2 + variance)

    def _noises(self) -> Sequence[float]:
        """Each arm's own noise. What the arms of a seed share cancels in the differences, as it does in tuning."""
        centred = self._values - self._values.mean(1, keepdims=True)
        variances = centred @ (self.differences - self.mean) / (self.pairs - 1) / self._weights
        even = self.sd**2 / float(self._weights @ self._weights)
        return [math.sqrt(variance) for variance in variances.clip(2 * _LEAST_SHARE_OF_NOISE * even, 2 * even)]

    def _as_hits(self) -> tuple[float, float, float] | None:
        """For all-or-nothing outcomes: the hits on each side of the contrast, and what a hit is worth."""
        threshold = 0.5 if self.metric.all_or_nothing else None
        if self.metric.may_split:
            threshold = intervals.all_or_nothing_threshold(self._values)
        if threshold is None:
            return None
        is_hit = self._values > threshold
        gap = 1.0 if self.metric.all_or_nothing else self._values[is_hit].mean() - self._values[~is_hit].mean()
        ours = self._weights.clip(min=0)
        theirs = (-self._weights).clip(min=0)
        hits = is_hit.sum(1)
        return float(ours @ hits / ours.sum()), float(theirs @ hits / theirs.sum()), float(gap * ours.sum())
