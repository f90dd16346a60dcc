"""From a sweep's arms to its findings."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ablate.analysis.arms import ArmRuns
from ablate.analysis.findings import ArmFindings, Effect, Findings, RunFigure, Trend
from ablate.analysis.limits import limits
from ablate.analysis.metrics import LOSSES, METRICS, Metric
from ablate.analysis.verdict import ALPHA, Comparison, compare, critical_t, judge
from ablate.analysis.wording import along_ladder, answer
from ablate.records.run import RunRecord
from ablate.records.sweep_folder import Interaction, SweepRecord


@dataclass(frozen=True)
class _Rules:
    metric: Metric
    margin: float
    comparisons: int


def findings(sweep: SweepRecord, arms: Sequence[ArmRuns], loss: str) -> Findings:
    """`loss` is the metric that gives losses their unit."""
    metric = METRICS[sweep.metric or loss]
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
    described = [_describe(runs, metric.name, loss) for runs in arms]
    trends = _trends(comparisons, baselines)
    slopes = along_ladder(trends, comparisons, metric.higher_is_better)
    found_limits = limits(sweep, arms, rules.margin if metric.name in LOSSES else METRICS[loss].margin)
    return Findings(
        name=sweep.name,
        question=sweep.question,
        answer=_prefix(metric) + answer(described, comparisons, interactions, metric.unit) + slopes,
        command=sweep.command,
        design=sweep.design,
        metric=metric.name,
        title=metric.title,
        unit=metric.unit,
        higher_is_better=metric.higher_is_better,
        loss_unit=METRICS[loss].unit,
        margin=rules.margin,
        confidence=1 - ALPHA / rules.comparisons,
        match=sweep.match,
        complete=all(_is_over(runs) for runs in arms),
        arms=described,
        comparisons=comparisons,
        interactions=interactions,
        trends=trends,
        limits=[limit.text for limit in found_limits],
        limit_kinds=[limit.kind for limit in found_limits],
    )


def _margin(sweep: SweepRecord, metric: Metric, baselines: Iterable[ArmRuns]) -> float:
    """A loss's is in nats for each of the baseline's tokens, and a cost's is a share of the baseline's."""
    records = [record for runs in baselines for record in runs.records]
    scale = records[0].unit_of(metric.name) if records else 1.0
    if metric.relative:
        scale = statistics.mean([value for record in records if (value := metric.of(record))] or [1.0])
    return (metric.margin if sweep.margin is None else sweep.margin) * (1.0 if math.isnan(scale) else scale)


def _prefix(metric: Metric) -> str:
    return "" if metric.name in LOSSES else f"{metric.title}: "


def _is_over(runs: ArmRuns) -> bool:
    if runs.tuning is None:
        return runs.complete
    return runs.tuning.complete and (runs.complete or runs.tuning.best is None)


def _blocker(involved: Sequence[ArmRuns], metric: Metric) -> str | None:
    """Why there is not even a difference to show."""
    for runs in involved:
        if runs.tuning and not runs.tuning.complete:
            return f"the tuning of {runs.arm.name} has not finished"
        if runs.tuning and runs.tuning.best is None:
            return f"{runs.arm.name} diverged at every rate that was tried"
    if not all(runs.confirming for runs in involved):
        return "its one seed chose the rates, which leaves none to judge them on"
    for runs in involved:
        # Judging the runs that happen to be done, again and again, would find effects that are not there.
        if not runs.complete:
            missing = sum(not (run and run[1].done) for run in runs.confirming)
            return f"{missing} of {len(runs.confirming)} runs of {runs.arm.name} have no result yet"
    if len({len(runs.confirming) for runs in involved}) > 1:
        return "the arms have different numbers of seeds"
    if len({record.val_hash for runs in involved for record in runs.records}) > 1:
        return "the arms were scored on different validation text"
    for runs in involved if metric.name != "sensitivity" else ():
        if any(record.status == "finished" and metric.of(record) is None for record in runs.records):
            return f"{runs.arm.name} has no {metric.name}: {metric.absent or 'it has not been measured'}"
    records = [record for runs in involved for record in runs.records]
    if metric.name in ("val_loss", "long_context_loss") and len({record.tokenizer_hash for record in records}) > 1:
        return "a loss per token means nothing across tokenizers"
    if "spike" in metric.name and len({record.measures.get("spike_window") for record in records} - {None}) > 1:
        return "the arms' spike scores have different windows"
    return None


def _unless_on_edge(result: Comparison, involved: Sequence[ArmRuns]) -> Comparison:
    for runs in involved:
        if runs.tuning and runs.tuning.edge and result.verdict not in ("unstable", "withheld"):
            side = "lowest" if runs.tuning.edge == "low" else "highest"
            return result.withheld(f"the best rate of {runs.arm.name} is the {side} that was tried")
    return result


def _against_baseline(runs: ArmRuns, baseline: ArmRuns, rules: _Rules) -> Effect:
    differences, untuned = [], None
    if blocker := _blocker([runs, baseline], rules.metric):
        result = Comparison("withheld", reason=blocker)
    else:
        theirs, ours = baseline.values(rules.metric.name), runs.values(rules.metric.name)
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
    if rules.metric.higher_is_better and result.verdict in ("better", "worse"):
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


def _describe(runs: ArmRuns, metric: str, loss: str) -> ArmFindings:
    values, records = runs.values(metric), runs.records
    finite = [value for value in values if value is not None]
    whole = bool(finite) and len(finite) == len(values)  # a mean of the survivors would flatter an unstable arm
    speeds = [record.tokens_per_s for record in records if record.tokens_per_s]
    keys = ("params", "params_non_embedding", "flops_per_token", "kv_bytes_per_token")
    costs: dict[str, Any] = {key: getattr(records[0], key) if records else None for key in keys}
    losses, measured = [value for value in runs.values(loss) if value is not None], defaultdict(list)
    for key, value in (item for record in records for item in record.measures.items()):
        if value is not None:
            measured[key].append(value)
    return ArmFindings(
        **runs.arm.model_dump(include={"name", "rung", "baseline", "overrides", "factors", "matched", "remainder"}),
        lr=runs.lr,
        tuning=runs.tuning,
        runs=[
            RunFigure(
                seed=seed, status=run[1].status if run else "queued", value=value, folder=run and run[0].path.name
            )
            for seed, run, value in zip(runs.arm.seeds, runs.confirming, values, strict=True)
        ],
        mean=statistics.mean(finite) if whole else None,
        sd=statistics.stdev(finite) if whole and len(finite) > 1 else None,
        tokens_per_s=statistics.median(speeds) if speeds else None,
        peak_memory_bytes=max((record.peak_memory_bytes or 0 for record in records), default=0) or None,
        kernel=", ".join(sorted({record.kernel for record in records})) or None,
        loss=statistics.mean(losses) if losses and len(losses) == len(values) else None,
        measures={key: statistics.median(values) for key, values in measured.items()},
        **costs,
    )


def _trends(comparisons: Sequence[Effect], baselines: dict[str, ArmRuns]) -> list[Trend]:
    scales = {rung: runs.records[0] for rung, runs in baselines.items() if runs.records}
    against = next((key for key in ("params_non_embedding", "tokens") if _varies(scales.values(), key)), None)
    if against is None:
        return []
    trends = []
    names = list(dict.fromkeys(effect.arm for effect in comparisons))
    for name in names:
        effects = [e for e in comparisons if e.arm == name and e.interval and e.verdict != "withheld"]
        x = [float(getattr(scales[effect.rung], against)) for effect in effects]
        slope = interval = None
        if len(set(x)) > 1 and len({effect.seeds for effect in effects}) == 1:
            # Rungs share their seeds, so each seed gets its own slope and the seeds are the replicates.
            slopes = np.polyfit(np.log10(x), np.array([e.differences for e in effects], dtype=float), 1)[0]
            half = critical_t(ALPHA / len(names), len(slopes) - 1) * slopes.std(ddof=1) / math.sqrt(len(slopes))
            slope = float(slopes.mean())
            interval = slope - half, slope + half
        rungs = [effect.rung for effect in effects]
        trends.append(Trend(arm=name, against=against, x=x, rungs=rungs, slope=slope, interval=interval))
    return trends


def _varies(records: Iterable[RunRecord], key: str) -> bool:
    return len({getattr(record, key) for record in records}) > 1
