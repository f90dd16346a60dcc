"""The verdict on losses that came from anywhere."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

from ablate.errors import UsageError
from ablate.method.findings import Effect, Verdict
from ablate.method.judge import judge
from ablate.method.plan import Arm, Plan
from ablate.method.trials import Outcome, Trial
from ablate.report.text.reasons import explained
from ablate.store.metrics import METRICS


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

    @classmethod
    def of(cls, effect: Effect) -> "Comparison":
        return cls(**{field.name: getattr(effect, field.name) for field in fields(cls)})


def by_label(effects: Iterable[Effect]) -> dict[str, Comparison]:
    return {effect.label: Comparison.of(effect) for effect in effects}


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
    seeds = list(range(len(baseline)))
    arms = [Arm(name="the baseline", baseline=True, seeds=seeds), Arm(name="the variant", baseline=False, seeds=seeds)]
    plan = Plan(arms=arms, metric=METRICS["val_loss"], margin=margin, other_comparisons=comparisons - 1)
    outcomes = {
        Trial(arm.cell, "confirm", seed, ()): Outcome(loss, loss)
        for arm, losses in zip(arms, (baseline, variant), strict=True)
        for seed, loss in enumerate(losses)
    }
    (effect,) = explained(judge(plan, outcomes)).comparisons
    return Comparison.of(effect)


def _losses(values: Iterable[float | None]) -> list[float | None]:
    try:
        numbers = [math.nan if value is None else float(value) for value in values]
    except (TypeError, ValueError) as error:
        raise UsageError(f"compare takes one final loss for each seed: {error}") from None
    return [number if math.isfinite(number) else None for number in numbers]
