"""The verdict on losses that came from anywhere."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real

from ablate.errors import UsageError
from ablate.method.findings import Effect, Verdict
from ablate.method.judge import judge
from ablate.method.plan import Arm, Plan, Setting
from ablate.method.trials import Outcome, Stage, Trial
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


Losses = Iterable[float | None] | Mapping[float, Iterable[float | None]]  # by seed, or by learning rate and then seed


def compare(
    baseline_losses: Losses,
    variant_losses: Losses,
    comparisons: int = 1,
    margin: float = 0.01,
    earlier_seed_counts: Sequence[int] = (),
) -> Comparison:
    """Judge final losses that are paired by seed. Lower is better, and None or NaN is a diverged run.

    Losses by learning rate are judged as a multirun's are: the first seed chooses each arm's rate, and the interval
    holds the error of that. `comparisons` is how many were planned together, `margin` the smallest difference worth
    acting on, and `earlier_seed_counts` the numbers of these seeds that were compared before.
    """
    has_rates = isinstance(baseline_losses, Mapping)
    if has_rates != isinstance(variant_losses, Mapping):
        raise UsageError("Give the losses of both arms by learning rate, or those of neither.")
    by_arm = {"the baseline": _by_setting(baseline_losses), "the variant": _by_setting(variant_losses)}
    counts = list(dict.fromkeys(len(losses) for of_arm in by_arm.values() for losses in of_arm.values()))
    if len(counts) != 1:
        raise UsageError(f"Losses are paired by seed, but there are {' and '.join(map(str, counts))} of them.")
    if not (comparisons >= 1 and 0 <= margin < math.inf):
        raise UsageError(f"comparisons={comparisons} must be at least 1, and margin={margin} at least 0.")
    seeds = list(range(counts[0]))
    tuning_seeds = seeds[:has_rates]
    arms: list[Arm] = []
    outcomes = {}
    for name, of_arm in by_arm.items():
        rates = sorted(lr for setting in of_arm for _, lr in setting)
        arms.append(Arm(name=name, baseline=not arms, seeds=seeds[has_rates:], tuning_seeds=tuning_seeds, grid=rates))
        for setting, losses in of_arm.items():
            for seed, loss in enumerate(losses):
                stage: Stage = "tune" if seed in tuning_seeds else "confirm"
                outcomes[Trial(("", name), stage, seed, setting)] = Outcome(loss, loss)
    plan = Plan(
        arms=arms,
        metric=METRICS["val_loss"],
        procedure="grid" if has_rates else "search",
        margin=margin,
        other_comparisons=comparisons - 1,
        earlier_seed_counts=sorted({count - has_rates for count in earlier_seed_counts if count - has_rates > 1}),
    )
    (effect,) = explained(judge(plan, outcomes)).comparisons
    return Comparison.of(effect)


def _by_setting(losses: Losses) -> dict[Setting, list[float | None]]:
    if not isinstance(losses, Mapping):
        return {(): _losses(losses)}
    if not losses or not all(isinstance(lr, Real) and 0 < float(lr) < math.inf for lr in losses):
        raise UsageError(f"The keys must be learning rates above 0, and not {list(losses)}.")
    by_setting: dict[Setting, list[float | None]] = {(("lr", float(lr)),): _losses(losses[lr]) for lr in losses}
    if not all(by_setting.values()):
        raise UsageError("Each learning rate needs the loss of at least one seed.")
    return by_setting


def _losses(values: Iterable[float | None]) -> list[float | None]:
    try:
        numbers = [math.nan if value is None else float(value) for value in values]
    except (TypeError, ValueError) as error:
        raise UsageError(f"compare takes one final loss for each seed: {error}") from None
    return [number if math.isfinite(number) else None for number in numbers]
