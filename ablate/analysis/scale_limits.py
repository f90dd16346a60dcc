"""What a sweep's multipliers, predictions and carried learning rates do not show."""

from collections.abc import Iterator, Sequence

from ablate.analysis.arms import ArmRuns
from ablate.analysis.findings import Scale
from ablate.analysis.limits import Limit
from ablate.analysis.prediction import LEAST_RUNGS
from ablate.analysis.wording import listed
from ablate.records.sweep_folder import SweepRecord


def scale_limits(sweep: SweepRecord, arms: Sequence[ArmRuns], scale: Scale) -> Iterator[Limit]:
    yield from _of_carried_rates(arms[: len(sweep.arms)])
    rungs = len({arm.ladder_rung for arm in sweep.arms if not arm.predicted})
    if scale.predictions and rungs == LEAST_RUNGS:
        yield Limit("multiplier", "Three rungs fit the law exactly, so the predictions' intervals take it on trust.")
    known = [multiplier for multiplier in scale.multipliers if multiplier.per_flop]
    if not known:
        return
    spent = "on more steps at the same learning rate" if sweep.budgets else "as this ladder spends it"
    yield Limit("multiplier", f"A multiplier takes the baseline to spend further compute {spent}.")
    if (epochs := max(record.epochs for runs in arms for record in runs.records)) > 1:
        yield Limit(
            "repeated_text",
            f"The longest runs take {epochs:.2g} epochs. Repeated text flattens the baseline's curve, which "
            "exaggerates every multiplier.",
        )
    if not sweep.budgets and len({arm.ladder_rung for arm in sweep.arms}) == 2:
        yield Limit("multiplier", "Two rungs cannot show how the curve bends, which widens the multipliers' intervals.")
    if lost := [runs.arm.label for runs in arms if runs.arm.baseline and None in runs.values("val_loss")]:
        yield Limit("unstable", f"The baseline's curve leaves out {listed(lost)}, where runs diverged or are missing.")
    if beyond := [multiplier.label for multiplier in known if multiplier.is_extrapolated]:
        yield Limit("multiplier", f"The baseline's curve is extrapolated for {listed(beyond)}.")
    if untimed := [multiplier.label for multiplier in known if multiplier.per_second is None]:
        yield Limit("multiplier", f"There is no worth in seconds for {listed(untimed)}, whose step was not timed.")


def _of_carried_rates(arms: Sequence[ArmRuns]) -> Iterator[Limit]:
    carried = [runs.carried for runs in arms if runs.carried]
    if sources := list(dict.fromkeys(carried_rate.arm.rung for carried_rate in carried if not carried_rate.drift)):
        yield Limit(
            "carried_rate",
            f"Budgets that share a trunk share a learning rate, which was tuned at {listed(sources)}. The verdicts "
            "hold for that learning rate.",
        )
    if places := list(_where_rates_were_carried_up(arms)):
        yield Limit(
            "carried_rate",
            f"Learning rates were carried up to {listed(places)} and not tuned there. The intervals allow for a "
            "small drift of the best learning rate.",
        )


def _where_rates_were_carried_up(arms: Sequence[ArmRuns]) -> Iterator[str]:
    """A rung is named as a whole only if none of its arms was tuned there."""
    for rung in dict.fromkeys(runs.arm.rung for runs in arms):
        at_rung = [runs for runs in arms if runs.arm.rung == rung]
        carried = [runs for runs in at_rung if runs.carried and runs.carried.drift]
        if len(carried) == len(at_rung):
            yield rung
        else:
            yield from (runs.arm.label for runs in carried)
