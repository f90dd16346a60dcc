"""The verdicts of release fcb79f9, under which its stored sweeps finish: one look, and Bonferroni's correction."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from ablate.analysis.arms import ArmRuns
from ablate.analysis.comparability import ONE_SEED, incomparable
from ablate.analysis.findings import Effect, Verdicts
from ablate.analysis.metrics import LOSSES, Metric
from ablate.analysis.verdict import ALPHA, SIGNED_VERDICTS, Comparison, compare, judge, seeds_to_settle
from ablate.records.sweep_folder import Interaction, SweepRecord


@dataclass(frozen=True)
class _Rules:
    metric: Metric
    margin: float
    comparisons: int


def first_verdicts(sweep: SweepRecord, arms: Sequence[ArmRuns], metric: Metric) -> Verdicts:
    baselines = {runs.arm.rung: runs for runs in arms if runs.arm.baseline}
    variants = [runs for runs in arms if not runs.arm.baseline]
    rules = _Rules(metric, _margin(sweep, metric, baselines.values()), max(1, len(variants) + len(sweep.interactions)))
    comparisons = [_against_baseline(runs, baselines[runs.arm.rung], rules) for runs in variants]
    by_name = {(runs.arm.rung, runs.arm.name): runs for runs in arms}
    interactions = [
        _interaction(
            interaction,
            [by_name[interaction.rung, name] for name in interaction.weights],
            baselines[interaction.rung],
            rules,
        )
        for interaction in sweep.interactions
    ]
    level = ALPHA / rules.comparisons
    for effect in [*comparisons, *interactions]:
        say_what_would_settle(effect, rules.margin, level)
    return Verdicts(comparisons, interactions, [], [], rules.margin, 1 - level)


def say_what_would_settle(effect: Effect, margin: float, level: float) -> None:
    if effect.verdict == "inconclusive":
        differences = np.array(effect.differences, dtype=float)
        effect.reason = seeds_to_settle(differences.mean(), differences.std(ddof=1), margin, level, effect.seeds)[1]


def _margin(sweep: SweepRecord, metric: Metric, baselines: Iterable[ArmRuns]) -> float:
    """A loss's is in nats for each of the baseline's tokens, and a cost's is a share of the baseline's."""
    records = [record for runs in baselines for record in runs.records]
    scale = records[0].unit_of(metric.name) if records else 1.0
    if metric.relative:
        scale = statistics.mean([value for record in records if (value := metric.of(record))] or [1.0])
    return (metric.margin if sweep.margin is None else sweep.margin) * (1.0 if math.isnan(scale) else scale)


def _blocker(involved: Sequence[ArmRuns], metric: Metric) -> str | None:
    """Why there is not even a difference to show."""
    for runs in involved:
        if runs.tuning and not runs.tuning.complete:
            return f"the tuning of {runs.arm.name} has not finished"
        if runs.tuning and runs.tuning.best is None:
            return f"{runs.arm.name} diverged at every learning rate that was tried"
    if not all(runs.confirming for runs in involved):
        return ONE_SEED
    for runs in involved:
        # Judging the runs that happen to be done, again and again, would find effects that are not there.
        if not runs.complete:
            missing = sum(not (run and run[1].done) for run in runs.confirming)
            return f"{missing} of {len(runs.confirming)} runs of {runs.arm.name} have no result yet"
    return incomparable(involved, metric)


def _unless_on_edge(result: Comparison, involved: Sequence[ArmRuns]) -> Comparison:
    for runs in involved:
        if runs.tuning and runs.tuning.edge and result.verdict not in ("unstable", "withheld"):
            side = "lowest" if runs.tuning.edge == "low" else "highest"
            return result.withheld(f"the best learning rate of {runs.arm.name} is the {side} that was tried")
    return result


def _against_baseline(runs: ArmRuns, baseline: ArmRuns, rules: _Rules) -> Effect:
    differences, untuned = [], None
    if blocker := _blocker([runs, baseline], rules.metric):
        result = Comparison("withheld", reason=blocker)
    else:
        theirs = baseline.values(rules.metric.name)
        ours = runs.values(rules.metric.name)
        result = _unless_on_edge(_compared(theirs, ours, rules), [runs, baseline])
        differences = [_difference(a, b) for a, b in zip(ours, theirs, strict=True)]
        if runs.tuning and baseline.tuning and rules.metric.name in LOSSES:
            untuned = _difference(runs.tuning.loss_at(baseline.lr), baseline.tuning.loss_at(baseline.lr))
    return Effect(
        arm=runs.arm.name,
        rung=runs.arm.rung,
        baseline=baseline.arm.name,
        differences=differences,
        at_baseline_rate=untuned,
        **asdict(result),
    )


def _compared(theirs: list[float | None], ours: list[float | None], rules: _Rules) -> Comparison:
    if rules.metric.name in LOSSES or None in theirs + ours:
        return compare(theirs, ours, rules.comparisons, rules.margin)
    return _judged(np.array(ours, dtype=float) - np.array(theirs, dtype=float), rules)


def _judged(differences: np.ndarray, rules: _Rules) -> Comparison:
    """The figures keep the metric's own sign, and the verdict follows its direction."""
    result = judge(differences, rules.comparisons, rules.margin)
    if rules.metric.exact and len(differences) > 1 and not differences.any():
        return replace(result, verdict="equivalent", reason="")
    if rules.metric.higher_is_better and result.verdict in SIGNED_VERDICTS:
        return replace(result, verdict="worse" if result.verdict == "better" else "better")
    return result


def _difference(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b


def _interaction(interaction: Interaction, involved: list[ArmRuns], baseline: ArmRuns, rules: _Rules) -> Effect:
    """For two factors, both - one - other + neither. `better` means better together than their sum."""
    differences: list[float | None] = []
    if blocker := _blocker(involved, rules.metric):
        result = Comparison("withheld", reason=blocker)
    else:
        values = np.array([runs.values(rules.metric.name) for runs in involved], dtype=float)
        contrast = np.array(list(interaction.weights.values())) @ values
        differences = [None if math.isnan(value) else value for value in contrast]
        if diverged := int(np.isnan(values).sum()):
            reason = f"{diverged} of {values.size} runs diverged"
            result = Comparison("unstable" if len(contrast) > 1 else "withheld", seeds=len(contrast), reason=reason)
        else:
            result = _unless_on_edge(_judged(contrast, rules), involved)
    return Effect(
        arm=interaction.name,
        rung=interaction.rung,
        baseline=baseline.arm.name,
        differences=differences,
        **asdict(result),
    )
