"""From a sweep's arms to its findings."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ablate.analysis.arms import ArmRuns
from ablate.analysis.comparability import was_scored_anew
from ablate.analysis.findings import ArmFindings, Findings, RunFigure
from ablate.analysis.first_rule import first_verdicts
from ablate.analysis.limits import limits, search_limits
from ablate.analysis.metrics import LOSSES, METRICS
from ablate.analysis.replay import replayed_verdicts
from ablate.analysis.scale import scale_of
from ablate.analysis.scale_limits import scale_limits
from ablate.analysis.scale_wording import about_predictions, about_transfers, about_worth
from ablate.analysis.trends import trends
from ablate.analysis.wording import about_the_search, answer, at_predicted_rungs
from ablate.records.sweep_folder import Final, Prediction, SweepRecord


def findings(
    sweep: SweepRecord,
    gathered: Sequence[ArmRuns],
    loss: str,
    predictions: Sequence[Prediction] = (),
    ideas_tried: int | None = None,
) -> Findings:
    """`loss` is the metric that gives losses their unit."""
    arms = gathered[: len(sweep.arms)]
    metric = METRICS[sweep.metric or loss]
    has_one_look = sweep.rule == 1 or metric.name == "sensitivity"
    verdicts = first_verdicts(sweep, arms, metric) if has_one_look else replayed_verdicts(sweep, arms, metric)
    found_limits = limits(sweep, arms, verdicts.margin if metric.name in LOSSES else METRICS[loss].margin)
    scale = scale_of(sweep, gathered, verdicts.comparisons, predictions, metric.name if metric.name in LOSSES else None)
    found_limits += [*scale_limits(sweep, gathered, scale), *search_limits(sweep, ideas_tried)]
    found = Findings(
        scale=scale,
        ideas_tried=ideas_tried,
        is_final=sweep.final is not None,
        name=sweep.name,
        question=sweep.question,
        answer="",
        command=sweep.command,
        design=sweep.design,
        metric=metric.name,
        title=metric.title,
        unit=metric.unit,
        higher_is_better=metric.higher_is_better,
        loss_unit=METRICS[loss].unit,
        rule=1 if has_one_look else sweep.rule,
        sequential=sweep.sequential,
        ending=sweep.ending,
        match=sweep.match,
        complete=_is_complete(sweep, gathered),
        arms=[_describe(runs, metric.name, loss, runs.arm.name in sweep.screened_out) for runs in arms],
        trends=trends(sweep, verdicts.comparisons, arms),
        limits=[limit.text for limit in found_limits],
        limit_kinds=[limit.kind for limit in found_limits],
        **verdicts._asdict(),
    )
    found.answer_paragraphs = _paragraphs(found, sweep.final)
    found.answer = " ".join(found.answer_paragraphs)
    return found


def _paragraphs(found: Findings, final: Final | None) -> list[str]:
    """The answer has a paragraph for each subject on which the sweep has something to say."""
    verdicts = [answer(found), *about_the_search(found, final)]
    predictions = [*about_predictions(found.scale, found.comparisons), *at_predicted_rungs(found)]
    worth = list(about_worth(found.scale))
    learning_rates = list(about_transfers(found.scale))
    return [" ".join(sentences) for sentences in (verdicts, predictions, worth, learning_rates) if sentences]


def _is_complete(sweep: SweepRecord, arms: Sequence[ArmRuns]) -> bool:
    if was_scored_anew(sweep, arms):
        return False
    if sweep.has_searches:
        return sweep.ending is not None and all(found and found[1].done for runs in arms for _, found in runs.entries)
    return all(_is_over(runs) for runs in arms)


def _is_over(runs: ArmRuns) -> bool:
    if runs.tuning is None:
        return runs.complete
    return runs.tuning.complete and (runs.complete or runs.tuning.best is None)


def _describe(runs: ArmRuns, metric: str, loss: str, screened_out: bool) -> ArmFindings:
    values, records = runs.values(metric), runs.records
    finite = [value for value in values if value is not None]
    whole = bool(finite) and len(finite) == len(values)  # a mean of the survivors would flatter an unstable arm
    speeds = [record.tokens_per_s for record in records if record.tokens_per_s]
    keys = ("params", "params_non_embedding", "params_active", "flops_per_token", "kv_bytes_per_token")
    costs: dict[str, Any] = {key: getattr(records[0], key) if records else None for key in keys}
    losses = [value for value in runs.values(loss) if value is not None]
    measured = defaultdict(list)
    for key, value in (item for record in records for item in record.measures.items()):
        if value is not None:
            measured[key].append(value)
    rates = {found[0]: entry.lr for entry, found in runs.entries if found}
    return ArmFindings(
        **runs.arm.model_dump(
            include={
                "name",
                "rung",
                "condition",
                "baseline",
                "overrides",
                "factors",
                "matched",
                "remainder",
                "paired_share",
                "predicted",
            }
        ),
        screened_out=screened_out,
        lr=runs.lr,
        tuning=runs.tuning,
        runs=[
            RunFigure(
                seed=seed,
                status=run[1].status if run else "queued",
                value=value,
                folder=run and run[0].path.name,
                lr=rates.get(run[0]) if run else None,
            )
            for seed, run, value in zip(runs.arm.seeds, runs.confirming, values, strict=False)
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
