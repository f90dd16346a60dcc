"""Verdicts, look by look, with one error rate over all looks and contrasts. docs/method.md explains."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ablate.method.findings import SIGNED_VERDICTS, Effect, Reason, Verdict, because
from ablate.method.plan import Cell, Contrast, Plan
from ablate.method.stats.evidence import Estimate, Evidence
from ablate.method.stats.intervals import ALPHA, MOST_SEEDS_WORTH_NAMING, level_at, seeds_to_settle, share_interval

_MANY_SEEDS = 10  # with at least this many, and no more than one in this many diverged, the others still count

Cells = Mapping[Cell, Evidence]


@dataclass
class ContrastState:
    """Where one contrast stands after the latest look that it had."""

    effect: Effect
    is_open: bool = True  # whether more seeds could change it

    def conclude(self, verdict: Verdict, *why: Reason, is_open: bool = False) -> None:
        self.effect.verdict = verdict
        self.effect.why = list(why)
        self.effect.seeds_needed = None
        self.is_open = is_open


class Ledger:
    def __init__(self, plan: Plan, contrasts: Sequence[Contrast]) -> None:
        self.plan = plan
        self.metric = plan.metric
        self.states = {contrast: ContrastState(unjudged(contrast, because("no_runs"))) for contrast in contrasts}
        self.margin = plan.metric.margin if plan.margin is None else plan.margin
        self.evidence_at: dict[int, Cells] = {}  # as each look saw it, by that look's seeds
        self._comparisons = max(1, len(contrasts) + plan.other_comparisons)
        self._has_margin_in_units = False

    @property
    def open_cells(self) -> set[Cell]:
        return {cell for contrast, state in self.states.items() if state.is_open for cell in contrast.weights}

    @property
    def strictest_level(self) -> float:
        """Of the latest look's intervals."""
        return self.level(max(self.evidence_at, default=self.plan.seed_count), ALPHA / self._comparisons)

    def level(self, seeds: int, alpha: float) -> float:
        return level_at(seeds, alpha) if self.plan.sequential else alpha

    def look(self, seeds: int, cells: Cells) -> None:
        """Judge each open contrast on its first `seeds` seeds."""
        self.close_blocked(seeds, cells)
        self.evidence_at[seeds] = {cell: replace(cells[cell]) for cell in self.open_cells}
        estimates = {}
        for contrast, state in self.states.items():
            if state.is_open and seeds:
                self._put_margin_in_units(contrast, cells, seeds)
                estimates[contrast] = Estimate(contrast.weights, cells, seeds, self.metric)
        # Holm's steps: each contrast that has a winner hands its share of the error rate to the rest.
        while estimates:
            winners = sum(state.effect.verdict in SIGNED_VERDICTS for state in self.states.values())
            alpha = ALPHA / (self._comparisons - winners)
            for contrast, estimate in estimates.items():
                self._judge(contrast, estimate, cells, seeds, alpha)
            won = [contrast for contrast in estimates if self.states[contrast].effect.verdict in SIGNED_VERDICTS]
            for contrast in won or list(estimates):
                _note_look(self.states[contrast].effect, estimates.pop(contrast), seeds)

    def close_blocked(self, seeds: int, cells: Cells) -> None:
        """Close each open contrast that has no difference to show on this many seeds."""
        for contrast, state in self.states.items():
            if state.is_open and (obstacle := next(self._obstacles(contrast, cells, seeds), None)):
                state.conclude("withheld", obstacle)

    def _obstacles(self, contrast: Contrast, cells: Cells, seeds: int) -> Iterator[Reason]:
        yield from filter(None, (cells[cell].obstacle for cell in contrast.weights))
        bases: dict[tuple[str, str], str] = {}
        for rung, name in contrast.weights:
            done = cells[rung, name].done(seeds)
            if len(done) < seeds:
                yield because("runs_missing", arm=name, missing=seeds - len(done), runs=seeds)
            for outcome in done:
                if outcome.loss is not None and outcome.value is None:
                    yield because("unmeasured", arm=name, metric=self.metric.name)
                for what, basis in outcome.basis.items():
                    if bases.setdefault((rung, what), basis) != basis:
                        yield because("unlike_basis", what=what, metric=self.metric.name)

    def _objections(self, contrast: Contrast, cells: Cells) -> Iterator[Reason]:
        """Why a difference that can be shown cannot carry a verdict."""
        passes = max((outcome.passes for cell in contrast.weights for outcome in cells[cell].done()), default=0)
        if self.plan.most_passes and passes > self.plan.most_passes:
            yield because("repeated_data", passes=passes, most=self.plan.most_passes)
        for rung, name in contrast.weights:
            evidence = cells[rung, name]
            yield from evidence.objections
            if evidence.fit and evidence.fit.edge:
                yield because("best_rate_on_edge", arm=name, side=evidence.fit.edge)
            for rule in self.plan.equal_sizes:
                own, baselines = (cells[rung, arm].done()[0] for arm in (name, contrast.baseline))
                gap = rule.gap(own.sizes | own.other_sizes, baselines.sizes | baselines.other_sizes)
                if abs(gap) > rule.tolerance:
                    yield because(rule.objection, arm=name, gap=gap)

    def _put_margin_in_units(self, contrast: Contrast, cells: Cells, seeds: int) -> None:
        """A loss's margin is in the unit that the baseline's is tuned in, and a cost's is a share of the baseline's."""
        if self._has_margin_in_units:
            return
        self._has_margin_in_units = True
        outcomes = cells[contrast.rung, contrast.baseline].done(seeds)
        if self.metric.relative:
            self.margin *= statistics.mean([outcome.value for outcome in outcomes if outcome.value] or [1.0])
        elif self.metric.is_loss and outcomes:
            self.margin *= outcomes[0].unit

    def _judge(self, contrast: Contrast, estimate: Estimate, cells: Cells, seeds: int, alpha: float) -> None:
        state = self.states[contrast]
        self._judge_finished_seeds(state, estimate, seeds, alpha)
        if estimate.pairs < seeds:
            _weigh_divergences(state, contrast, cells, seeds, estimate.pairs)
        objections = {repr(reason): reason for reason in self._objections(contrast, cells)}
        if objections and state.effect.verdict not in ("unstable", "withheld"):
            divergences = [reason for reason in state.effect.why if reason.kind == "diverged"]
            state.conclude("withheld", *objections.values(), *divergences)

    def _judge_finished_seeds(self, state: ContrastState, estimate: Estimate, seeds: int, alpha: float) -> None:
        effect = state.effect
        effect.seeds = seeds
        effect.difference = estimate.mean if estimate.pairs else None
        if estimate.pairs < 2:
            effect.interval = effect.confidence = effect.p_value = None
            state.conclude("withheld", because("one_seed"))
            return
        level = self.level(seeds, alpha)
        low, high = effect.interval = estimate.interval(level)
        effect.confidence = 1 - level
        effect.p_value = estimate.p_value
        if self.metric.exact and not estimate.differences.any():
            state.conclude("equivalent")
            return
        if fault := self._wiring_fault(estimate):
            state.conclude("withheld", fault)
            return

        # Only one end of an interval can make `equivalent` false, so each contrast may spend two shares on it.
        strict_level = self.level(seeds, min(alpha, 2 * ALPHA / self._comparisons))
        strict_low, strict_high = estimate.interval(strict_level)
        is_equivalent = max(-strict_low, strict_high) < self.margin
        has_sign = high < 0 or low > 0
        if has_sign and not is_equivalent:
            is_large = min(abs(low), abs(high)) > self.margin
            verdict: Verdict = "better" if (low > 0) == self.metric.higher_is_better else "worse"
            state.conclude(verdict, because("beyond_margin" if is_large else "perhaps_within_margin"))
            return
        if max(-low, high) < self.margin:  # the interval that is shown is the one that decides
            level = strict_level
            effect.interval = strict_low, strict_high
            effect.confidence = 1 - level
        if not is_equivalent:
            self._leave_open(state, estimate, level)
        elif strict_high < 0 or strict_low > 0:
            state.conclude("equivalent", because("real_but_within_margin"))
        else:
            state.conclude("equivalent")

    def _wiring_fault(self, estimate: Estimate) -> Reason | None:
        is_tied = not estimate.is_all_or_nothing and not estimate.differences.any()
        if is_tied and (self.metric.is_loss or not estimate.changes_the_loss):
            return because("identical_values")
        if self.metric.is_loss and not estimate.varies_with_the_seed:
            return because("seed_changes_nothing")
        return None

    def _leave_open(self, state: ContrastState, estimate: Estimate, level: float) -> None:
        if estimate.is_all_or_nothing:
            state.conclude("inconclusive", because("all_or_nothing"), is_open=True)
        elif needed := seeds_to_settle(estimate.mean, estimate.sd, self.margin, level):
            more = max(1, needed - state.effect.seeds)
            state.conclude("inconclusive", because("more_seeds", more=more), is_open=True)
            state.effect.seeds_needed = state.effect.seeds + more
        else:
            state.conclude("inconclusive", because("too_many_seeds", most=MOST_SEEDS_WORTH_NAMING), is_open=True)


def unjudged(contrast: Contrast, why: Reason) -> Effect:
    return Effect(arm=contrast.name, rung=contrast.rung, baseline=contrast.baseline, why=[why])


def _note_look(effect: Effect, estimate: Estimate, seeds: int) -> None:
    effect.differences = [None if np.isnan(value) else float(value) for value in estimate.by_seed]
    if effect.interval:
        effect.looks.append((seeds, *effect.interval))
        effect.tuning_error = estimate.tuning_error or None


def _weigh_divergences(state: ContrastState, contrast: Contrast, cells: Cells, seeds: int, pairs: int) -> None:
    """A rare divergence may back the other seeds' verdict, or void it."""
    effect = state.effect
    divergences = []
    signs = set()
    for (rung, name), weight in contrast.weights.items():
        if count := sum(outcome.loss is None for outcome in cells[rung, name].done(seeds)):
            low, high = share_interval(count, seeds)
            divergences.append(because("diverged", arm=name, diverged=count, runs=seeds, low=low, high=high))
            signs.add(weight > 0)
    is_rare = (seeds - pairs) * _MANY_SEEDS <= seeds
    only_the_loser_diverged = signs == {effect.verdict == "worse"} and contrast.kind != "interaction"
    if not is_rare:
        effect.difference = effect.interval = effect.p_value = None
        may_prove_rare = seeds - pairs == 1
        state.conclude("unstable" if seeds > 1 else "withheld", *divergences, is_open=may_prove_rare)
    elif effect.verdict in SIGNED_VERDICTS and only_the_loser_diverged:
        effect.why += divergences
    else:
        was_open = effect.verdict == "inconclusive"
        state.conclude("unstable", *divergences, because("of_other_seeds", seeds=pairs), is_open=was_open)
