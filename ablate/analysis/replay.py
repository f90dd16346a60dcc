"""A sweep's verdicts from its stored runs: the looks that its protocol took, taken again."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from ablate.analysis.arms import ArmRuns, setting_of
from ablate.analysis.comparability import ONE_SEED, SCORED_ANEW, incomparable, was_scored_anew
from ablate.analysis.contrasts import Cell, Contrast, contrasts_of
from ablate.analysis.evidence import Estimate, Evidence, Outcome
from ablate.analysis.findings import Disagreement, Effect, Verdicts
from ablate.analysis.ledger import Ledger, Standing
from ablate.analysis.looks import looks_up_to, refinements_before
from ablate.analysis.metrics import LOSSES, Metric
from ablate.analysis.verdict import ALPHA, Comparison
from ablate.records.sweep_folder import SweepRecord

Arms = Mapping[Cell, ArmRuns]


def replayed_verdicts(sweep: SweepRecord, gathered: Sequence[ArmRuns], metric: Metric) -> Verdicts:
    """A predicted rung is judged apart from the ladder, with an error rate of its own."""
    ladder, *predicted = (_of_phase(sweep, gathered, metric, phase) for phase in sweep.phases)
    for verdicts in predicted:
        ladder.comparisons.extend(verdicts.comparisons)
        ladder.interactions.extend(verdicts.interactions)
    return ladder


def _of_phase(sweep: SweepRecord, gathered: Sequence[ArmRuns], metric: Metric, phase: str) -> Verdicts:
    arms = {runs.arm.cell: runs for runs in gathered if runs.arm.phase == phase}
    ledger = Ledger(contrasts_of(sweep, sweep.screened_out, phase), metric, sweep.margin, sweep.sequential)
    is_scored_anew = was_scored_anew(sweep, arms.values())
    for contrast, standing in ledger.standings.items():
        if reason := SCORED_ANEW if is_scored_anew else _incomparable(contrast, arms, metric):
            standing.result = Comparison("withheld", reason=reason)
            standing.is_open = False
    looks = [sweep.seed_count]
    if sweep.sequential:
        reached = max(len(runs.confirming) for runs in arms.values())
        looks = looks_up_to(max(reached, looks_up_to(sweep.seed_count)[0]))
    for seeds in looks:
        ledger.look(seeds, _evidence(arms, ledger.open_cells, seeds, metric))

    effects: dict[str, list[Effect]] = {"comparison": [], "interaction": [], "pooled": []}
    for contrast in contrasts_of(sweep, phase=phase):
        standing = ledger.standings.get(contrast) or Standing(screened_out(sweep.screening, contrast.name))
        effects[contrast.kind].append(_effect(contrast, standing, arms, metric))
    strictest = ledger.level(looks[-1], ALPHA / max(1, len(ledger.standings)))
    disagreements = list(_disagreements(ledger, arms))
    return Verdicts(
        effects["comparison"], effects["interaction"], effects["pooled"], disagreements, ledger.margin, 1 - strictest
    )


def screened_out(screening: Mapping[str, float | None], name: str) -> Comparison:
    return Comparison("withheld", reason=f"screening ranked it {list(screening).index(name) + 1} of {len(screening)}")


def _incomparable(contrast: Contrast, arms: Arms, metric: Metric) -> str | None:
    if not all(arms[cell].arm.seeds for cell in contrast.weights):
        return ONE_SEED
    for rung in {rung for rung, _ in contrast.weights}:
        if reason := incomparable([arms[cell] for cell in contrast.weights if cell[0] == rung], metric):
            return reason
    return None


def _evidence(arms: Arms, cells: set[Cell], seeds: int, metric: Metric) -> dict[Cell, Evidence]:
    """Each arm's runs, with its tuning as it stood at this look."""
    found = {}
    for cell in cells:
        runs = arms[cell]
        evidence = found[cell] = Evidence([Outcome.of(run and run[1], metric) for run in runs.confirming])
        confirmed = [(entry, run) for entry, run in runs.entries if entry.stage == "confirm"]
        evidence.settings = [setting_of(entry) for entry, run in confirmed if run in runs.confirming]
        if runs.tuning or runs.carried:
            evidence.fit = runs.fit(refinements_before(seeds))
            if evidence.fit is None:
                evidence.obstacle = f"the tuning of {runs.arm.name} has not finished"
            elif evidence.fit.best is None:
                evidence.obstacle = f"{runs.arm.name} diverged at every learning rate that was tried"
    return found


def _effect(contrast: Contrast, standing: Standing, arms: Arms, metric: Metric) -> Effect:
    effect = Effect(
        arm=contrast.name,
        rung=contrast.rung,
        baseline=contrast.baseline,
        differences=standing.differences,
        confidence=None if standing.level is None else 1 - standing.level,
        tuning_error=standing.tuning_error or None,
        looks=standing.looks,
        **asdict(standing.result),
    )
    if contrast.kind == "comparison" and standing.differences and metric.name in LOSSES:
        effect.at_baseline_rate = _at_baseline_rate(
            arms[contrast.rung, contrast.name], arms[contrast.rung, contrast.baseline]
        )
    return effect


def _at_baseline_rate(variant: ArmRuns, baseline: ArmRuns) -> float | None:
    points = [(point.loss, point.lr) for point in baseline.tuning.points if point.loss] if baseline.tuning else []
    if not points or variant.tuning is None:
        return None
    lowest, lr = min(points)
    variant_loss = variant.tuning.loss_at(lr)
    return None if variant_loss is None else variant_loss - lowest


def _disagreements(ledger: Ledger, arms: Arms) -> Iterator[Disagreement]:
    """Each arm's effect is compared between each two conditions. These tests have a 5% of their own."""
    judged = [
        contrast for contrast, standing in ledger.standings.items() if contrast.kind == "comparison" and standing.looks
    ]
    pairs = [(a, b) for a, b in itertools.combinations(judged, 2) if a.name == b.name]
    clearest: dict[str, tuple[float, Disagreement]] = {}
    for first, second in pairs:
        weights = first.weights | {cell: -weight for cell, weight in second.weights.items()}
        seeds = min(ledger.standings[contrast].looks[-1][0] for contrast in (first, second))
        estimate = Estimate(weights, _evidence(arms, set(weights), seeds, ledger.metric), seeds, ledger.metric)
        if estimate.pairs < 2:
            continue
        low, high = estimate.interval(ledger.level(seeds, ALPHA / len(pairs)))
        clearance = max(low, -high)
        if clearance > clearest.get(first.name, (0.0,))[0] and max(-low, high) > ledger.margin:
            rungs = first.rung, second.rung
            clearest[first.name] = (
                clearance,
                Disagreement(arm=first.name, rungs=rungs, difference=estimate.mean, interval=(low, high)),
            )
    return (disagreement for _, disagreement in clearest.values())
