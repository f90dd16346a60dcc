"""What a sweep's stored runs say about scale: multipliers, predictions, and whether the learning rate transferred."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from ablate.analysis.arms import ArmRuns, fit_of
from ablate.analysis.contrasts import Cell
from ablate.analysis.findings import ComputePoint, Effect, Scale, Transfer
from ablate.analysis.prediction import checked
from ablate.analysis.transfer import best_rate, has_held
from ablate.analysis.worth import Trained, has_curve, multipliers
from ablate.records.run import StepTimes
from ablate.records.sweep_folder import Prediction, SweepRecord


def scale_of(
    sweep: SweepRecord,
    arms: Sequence[ArmRuns],
    comparisons: Sequence[Effect],
    predictions: Sequence[Prediction],
    loss: str | None,
) -> Scale:
    """`arms` include the sweep's `budgets`. `loss` is the metric, if the sweep is judged by a loss."""
    by_cell = {runs.arm.cell: runs for runs in arms}
    scale = Scale(transfers=list(_transfers(by_cell)))
    if loss is None or not has_curve(sweep):
        return scale
    baselines = {arm.rung: by_cell[arm.cell] for arm in sweep.arms if arm.baseline}
    effects = {(effect.rung, effect.arm): effect for effect in comparisons}
    trained = {
        cell: _trained(runs, baselines[cell[0]], effects.get(cell), loss)
        for cell, runs in by_cell.items()
        if any(runs.confirming)
    }
    scale.multipliers, scale.trends = multipliers(sweep, trained)
    scale.predictions = checked(sweep, predictions, {cell: of_cell.losses for cell, of_cell in trained.items()})
    scale.points = list(_points(sweep, trained))
    return scale


def _trained(runs: ArmRuns, baseline: ArmRuns, effect: Effect | None, loss: str) -> Trained:
    first = runs.records[0]
    return Trained(
        flops=float(first.flops_per_token * first.tokens),
        steps=first.steps,
        losses=runs.values(loss),
        val_hash=first.val_hash,
        verdict=effect.verdict if effect else None,
        tuning_error=(effect.tuning_error or 0.0) if effect else 0.0,
        step_times=_step_times(runs, baseline) if effect else None,
    )


def _step_times(runs: ArmRuns, baseline: ArmRuns) -> StepTimes | None:
    theirs = {record.hash for record in baseline.records}
    timed = (times for record in runs.records for rival, times in record.step_times.items() if rival in theirs)
    return next((times for times in timed if times.own), None)


def _points(sweep: SweepRecord, trained: Mapping[Cell, Trained]) -> Iterator[ComputePoint]:
    """Each arm's time is the baseline's, times the ratio that the two showed side by side."""
    baselines = {arm.rung: arm.name for arm in sweep.arms if arm.baseline}
    for arm in [*sweep.arms, *sweep.budgets]:
        if (of_arm := trained.get(arm.cell)) is None or not of_arm.whole_losses:
            continue
        at_rung = [other.step_times for (rung, _), other in trained.items() if rung == arm.rung and other.step_times]
        step = statistics.median(turn for times in at_rung for turn in times.rival) if at_rung else None
        if step and of_arm.step_times:
            step *= statistics.geometric_mean(of_arm.step_times.own) / statistics.geometric_mean(
                of_arm.step_times.rival
            )
        is_timed = arm.baseline or of_arm.step_times
        yield ComputePoint(
            arm=baselines[arm.rung] if arm.baseline else arm.name,
            rung=arm.rung,
            condition=arm.condition,
            flops=of_arm.flops,
            seconds=step * of_arm.steps if step and is_timed else None,
            loss=statistics.fmean(of_arm.whole_losses),
        )


def _transfers(arms: Mapping[Cell, ArmRuns]) -> Iterator[Transfer]:
    for runs in arms.values():
        search = runs.arm.search
        if search and search.source and search.takes_rate == "never":
            below = arms[search.source]
            lower, upper = (fit_of(of_rung.arm, of_rung.entries, refinements=0) for of_rung in (below, runs))
            if lower and upper:
                yield Transfer(
                    arm=runs.arm.name,
                    rungs=(below.arm.rung, runs.arm.rung),
                    rates=(best_rate(lower), best_rate(upper)),
                    held=has_held(lower, upper),
                    not_reached=_tuned_above(runs, arms) if has_held(lower, upper) else [],
                )


def _tuned_above(checked: ArmRuns, arms: Mapping[Cell, ArmRuns]) -> list[str]:
    arm_and_condition = checked.arm.name, checked.arm.condition
    ladder = [
        runs for runs in arms.values() if (runs.arm.name, runs.arm.condition) == arm_and_condition and runs.tuning
    ]
    return [runs.arm.rung for runs in ladder if runs.arm.search and runs.arm.search.takes_rate == "if_held"]
