"""The paired t interval, and the verdict that it gives. docs/method.md explains the choices."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import special

from ablate.errors import UsageError
from ablate.terminal import counted

Verdict = Literal["better", "worse", "equivalent", "inconclusive", "unstable", "withheld"]
SIGNED_VERDICTS = ("better", "worse")  # those that settle the sign of a difference

ALPHA = 0.05
_POWER = 0.8
_MOST_SEEDS = 100_000
_MOST_WORTH_NAMING = 200


@dataclass(frozen=True)
class Comparison:
    """`difference` is the variant's mean minus the baseline's. `reason` says what the verdict alone does not."""

    verdict: Verdict
    difference: float | None = None
    interval: tuple[float, float] | None = None
    p_value: float | None = None  # two-sided, and not corrected for the number of comparisons
    seeds: int = 0
    seeds_needed: int | None = None
    reason: str = ""

    def withheld(self, reason: str) -> "Comparison":
        return replace(self, verdict="withheld", reason=reason, seeds_needed=None)


def compare(
    baseline_losses: Iterable[float | None],
    variant_losses: Iterable[float | None],
    comparisons: int = 1,
    margin: float = 0.01,
) -> Comparison:
    """Judge final losses that are paired by seed. Lower is better, and None or NaN is a diverged run.

    `comparisons` is how many were planned together, and `margin` the smallest difference worth acting on.
    """
    baseline = _losses(baseline_losses)
    variant = _losses(variant_losses)
    if len(baseline) != len(variant):
        raise UsageError(f"Losses are paired by seed, but there are {len(baseline)} and {len(variant)} of them.")
    if not (comparisons >= 1 and 0 <= margin < math.inf):
        raise UsageError(f"comparisons={comparisons} must be at least 1, and margin={margin} at least 0.")
    n = len(baseline)
    diverged = {"": int((~np.isfinite(variant)).sum()), " baseline": int((~np.isfinite(baseline)).sum())}
    if any(diverged.values()):
        reason = ", ".join(f"{k} of {n}{whose} runs diverged" for whose, k in diverged.items() if k)
        return Comparison("unstable" if n > 1 else "withheld", seeds=n, reason=reason)
    result = judge(variant - baseline, comparisons, margin)
    if n > 1 and np.ptp(baseline) == np.ptp(variant) == 0:
        return result.withheld("every seed gave the same loss, so the seed may not be wired in")
    return result


def judge(differences: np.ndarray, comparisons: int, margin: float) -> Comparison:
    """Whether the mean of one finite difference per seed is below zero, above it, or inside the margin."""
    n = len(differences)
    if n < 2:
        reason = "one seed gives no verdict" if n else "there are no runs"
        return Comparison("withheld", float(differences[0]) if n else None, seeds=n, reason=reason)
    mean = float(differences.mean())
    sd = float(differences.std(ddof=1))
    alpha = ALPHA / comparisons
    half = critical_t(alpha, n - 1) * sd / math.sqrt(n)
    low, high = mean - half, mean + half
    p_value = 2 * float(special.stdtr(n - 1, -abs(mean) * math.sqrt(n) / sd)) if sd else float(mean == 0)
    result = Comparison("inconclusive", mean, (low, high), p_value, n)
    if not differences.any():
        return result.withheld("the values are identical, so the change may not be wired in")
    if -margin < low and high < margin:
        real = "a real difference, but inside the margin" if high < 0 or low > 0 else ""
        return replace(result, verdict="equivalent", reason=real)
    if high < 0 or low > 0:
        reason = "by more than the margin" if min(abs(low), abs(high)) > margin else "perhaps by less than the margin"
        return replace(result, verdict="better" if high < 0 else "worse", reason=reason)
    needed = seeds_needed((margin or abs(mean)) / sd, alpha, at_least=n + 1)
    reason = f"it would take roughly {needed} seeds" if needed else f"it would take over {_MOST_SEEDS:,} seeds"
    seen = seeds_needed(abs(mean) / sd, alpha, at_least=n + 1)
    if seen and seen < (needed or math.inf):
        reason += f", or {seen} if the difference is as large as it looks"
    return replace(result, seeds_needed=needed, reason=reason)


def critical_t(alpha: float, degrees: int) -> float:
    return float(special.stdtrit(degrees, 1 - alpha / 2))


def seeds_needed(effect: float, alpha: float, at_least: int = 2) -> int | None:
    """The fewest seeds that find an effect of this many standard deviations four times in five."""

    def enough(n: int) -> bool:
        missed = special.nctdtr(n - 1, effect * math.sqrt(n), critical_t(alpha, n - 1))
        return not missed > 1 - _POWER  # far out in the tail it is NaN, where nothing is missed

    if not enough(_MOST_SEEDS):
        return None
    low, high = at_least, _MOST_SEEDS
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle + 1, high)
    return low


def smallest_effect(level: float, seeds: int) -> float:
    """The effect that this many seeds find four times in five, in standard deviations of a paired difference."""
    return float(special.nctdtrinc(seeds - 1, 1 - _POWER, critical_t(level, seeds - 1))) / math.sqrt(seeds)


def seeds_to_settle(mean: float, sd: float, margin: float, level: float, seeds: int) -> tuple[int | None, str]:
    """The seeds that would give a verdict four times in five if the difference is what it seems, and that in words."""
    distance = max(abs(mean), margin - abs(mean))  # to zero for a winner, or to the margin for `equivalent`
    critical = -float(special.ndtri(level / 2))
    power = float(special.ndtri(_POWER))
    # Guenther's approximation to the t test's sample size.
    needed = ((critical + power) * sd / distance) ** 2 + critical**2 / 2 if distance else math.inf
    if needed > _MOST_WORTH_NAMING:
        return None, f"settling it would take over {_MOST_WORTH_NAMING} seeds"
    more = max(1, math.ceil(needed) - seeds)
    return seeds + more, f"about {counted(more, 'more seed')} should settle it"


def _losses(values: Iterable[float | None]) -> np.ndarray:
    try:
        return np.array([math.nan if value is None else float(value) for value in values], dtype=float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"compare takes one final loss for each seed: {error}") from None
