"""A sweep's verdicts, look by look, with one error rate over all looks and contrasts. docs/method.md explains.

The protocol keeps a ledger to know which arms go on, and the report keeps one over the same runs.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ablate.analysis import proportions
from ablate.analysis.contrasts import Cell, Contrast
from ablate.analysis.evidence import Estimate, Evidence
from ablate.analysis.looks import level_at
from ablate.analysis.metrics import LOSSES, Metric
from ablate.analysis.verdict import ALPHA, SIGNED_VERDICTS, Comparison, Verdict, seeds_to_settle

_MANY_SEEDS = 10  # with at least this many, and no more than one in this many diverged, the others still count


@dataclass
class Standing:
    """Where one contrast stands after the latest look that it had."""

    result: Comparison = field(default_factory=lambda: Comparison("withheld", reason="there are no runs"))
    is_open: bool = True  # whether more seeds could change it
    lacks_results: bool = False
    level: float | None = None  # of its interval
    tuning_error: float = 0.0
    differences: list[float | None] = field(default_factory=list)
    looks: list[tuple[int, float, float]] = field(default_factory=list)  # the seeds and the interval of each


class Ledger:
    def __init__(self, contrasts: Sequence[Contrast], metric: Metric, margin: float | None, sequential: bool) -> None:
        """`margin` is the sweep's own, if it has one. A ledger that is not `sequential` gets one look."""
        self.metric, self.sequential = metric, sequential
        self.standings = {contrast: Standing() for contrast in contrasts}
        self.margin = metric.margin if margin is None else margin
        self._has_margin_in_units = False

    @property
    def open_cells(self) -> set[Cell]:
        return {cell for contrast, standing in self.standings.items() if standing.is_open for cell in contrast.weights}

    def look(self, seeds: int, cells: Mapping[Cell, Evidence]) -> None:
        """Judge each open contrast on its first `seeds` seeds."""
        estimates = {}
        for contrast, standing in self.standings.items():
            if standing.is_open and not self.set_aside(contrast, cells, seeds):
                self._put_margin_in_units(contrast, cells, seeds)
                estimates[contrast] = Estimate(contrast.weights, cells, seeds, self.metric)
        # Holm's steps: each contrast that has a winner hands its share of the error rate to the rest.
        while True:
            winners = sum(
                not standing.is_open and standing.result.verdict in SIGNED_VERDICTS
                for standing in self.standings.values()
            )
            alpha = ALPHA / max(1, len(self.standings) - winners)
            for contrast, estimate in estimates.items():
                self._judge(contrast, estimate, cells, seeds, alpha)
            won = [contrast for contrast in estimates if self.standings[contrast].result.verdict in SIGNED_VERDICTS]
            for contrast in won or list(estimates):
                self._note_look(self.standings[contrast], estimates.pop(contrast), seeds)
            if not won:
                return

    def set_aside(self, contrast: Contrast, cells: Mapping[Cell, Evidence], seeds: int) -> bool:
        """Close a contrast that has no difference to show, and say whether it is one."""
        standing = self.standings[contrast]
        for cell in contrast.weights:
            evidence, name = cells[cell], cell[1]
            done = evidence.done(seeds)
            if evidence.obstacle:
                reason = evidence.obstacle
            elif len(done) < seeds:
                reason = f"{seeds - len(done)} of {seeds} runs of {name} have no result yet"
                standing.lacks_results = True
            elif any(outcome.loss is not None and outcome.value is None for outcome in done):
                reason = f"{name} has no {self.metric.name}: {self.metric.absent or 'it has not been measured'}"
            else:
                continue
            standing.result = standing.result.withheld(reason)
            standing.is_open = False
            return True
        return False

    def level(self, seeds: int, alpha: float) -> float:
        return level_at(seeds, alpha) if self.sequential else alpha

    def _put_margin_in_units(self, contrast: Contrast, cells: Mapping[Cell, Evidence], seeds: int) -> None:
        """A loss's margin is in nats for each of the baseline's tokens, and a cost's is a share of the baseline's."""
        if self._has_margin_in_units:
            return
        self._has_margin_in_units = True
        outcomes = cells[contrast.rung, contrast.baseline].done(seeds)
        if self.metric.relative:
            self.margin *= statistics.mean([outcome.value for outcome in outcomes if outcome.value] or [1.0])
        else:
            self.margin *= outcomes[0].unit

    def _note_look(self, standing: Standing, estimate: Estimate, seeds: int) -> None:
        standing.differences = [None if np.isnan(value) else float(value) for value in estimate.by_seed]
        if standing.result.interval:
            standing.looks.append((seeds, *standing.result.interval))
            standing.tuning_error = estimate.tuning_error

    def _judge(
        self, contrast: Contrast, estimate: Estimate, cells: Mapping[Cell, Evidence], seeds: int, alpha: float
    ) -> None:
        standing = self.standings[contrast]
        result, standing.level = self._of_finished_seeds(estimate, seeds, alpha)
        standing.is_open = result.verdict == "inconclusive"
        if estimate.pairs < seeds:
            result, standing.is_open = self._with_divergences(result, contrast, cells, seeds, estimate.pairs)
        for cell in contrast.weights:
            fit = cells[cell].fit
            if fit and fit.edge and result.verdict not in ("unstable", "withheld"):
                side = "lowest" if fit.edge == "low" else "highest"
                result = result.withheld(f"the best learning rate of {cell[1]} is the {side} that was tried")
                standing.is_open = False
        standing.result = result

    def _of_finished_seeds(self, estimate: Estimate, seeds: int, alpha: float) -> tuple[Comparison, float | None]:
        """The verdict, and the level of its interval."""
        if estimate.pairs < 2:
            difference = estimate.mean if estimate.pairs else None
            return Comparison("withheld", difference, seeds=seeds, reason="one seed gives no verdict"), None
        # Only one end of an interval can make `equivalent` false, so each contrast may spend two shares on it.
        strict_level = self.level(seeds, min(alpha, 2 * ALPHA / len(self.standings)))
        level = self.level(seeds, alpha)
        strict = estimate.interval(strict_level)
        usual = estimate.interval(level)
        result = Comparison("inconclusive", estimate.mean, usual, estimate.p_value, seeds)
        if not estimate.is_all_or_nothing and not estimate.differences.any():
            if self.metric.exact:
                return replace(result, verdict="equivalent"), level
            if self.metric.name in LOSSES or not estimate.changes_the_loss:
                return result.withheld("the values are identical, so the change may not be wired in"), level
        if self.metric.name in LOSSES and not estimate.varies_with_the_seed:
            return result.withheld("every seed gave the same loss, so the seed may not be wired in"), level
        if max(map(abs, strict)) < self.margin:
            reason = "a real difference, but inside the margin" if strict[1] < 0 or strict[0] > 0 else ""
            return replace(result, verdict="equivalent", interval=strict, reason=reason), strict_level
        if usual[1] < 0 or usual[0] > 0:
            verdict: Verdict = "better" if (usual[0] > 0) == self.metric.higher_is_better else "worse"
            is_large = min(map(abs, usual)) > self.margin
            reason = "by more than the margin" if is_large else "perhaps by less than the margin"
            return replace(result, verdict=verdict, reason=reason), level
        if max(map(abs, usual)) < self.margin:
            result, level = replace(result, interval=strict), strict_level
        return self._with_seeds_needed(result, estimate, level), level

    def _with_seeds_needed(self, result: Comparison, estimate: Estimate, level: float) -> Comparison:
        if estimate.is_all_or_nothing:
            return replace(result, reason="the outcomes are all or nothing, which takes many seeds")
        needed, reason = seeds_to_settle(estimate.mean, estimate.sd, self.margin, level, result.seeds)
        return replace(result, seeds_needed=needed, reason=reason)

    def _with_divergences(
        self, finished: Comparison, contrast: Contrast, cells: Mapping[Cell, Evidence], seeds: int, pairs: int
    ) -> tuple[Comparison, bool]:
        """The verdict, and whether it stays open. A rare divergence may back the other seeds' verdict, or void it."""
        counts = {cell: sum(outcome.loss is None for outcome in cells[cell].done(seeds)) for cell in contrast.weights}
        rates = "; ".join(
            f"{count} of {seeds} runs of {cell[1]} diverged ({proportions.rate_in_words(count, seeds)})"
            for cell, count in counts.items()
            if count
        )
        is_rare = (seeds - pairs) * _MANY_SEEDS <= seeds
        if not is_rare:
            may_prove_rare = seeds - pairs == 1
            return Comparison("unstable" if seeds > 1 else "withheld", seeds=seeds, reason=rates), may_prove_rare
        signs = {contrast.weights[cell] > 0 for cell, count in counts.items() if count}
        losers_diverged = signs == {finished.verdict == "worse"} and contrast.kind != "interaction"
        if finished.verdict in SIGNED_VERDICTS and losers_diverged:
            return replace(finished, reason=f"{finished.reason}; also, {rates}"), False
        reason = f"{rates}; the figures are of the other {pairs} seeds"
        unstable = replace(finished, verdict="unstable", reason=reason, seeds_needed=None)
        return unstable, finished.verdict == "inconclusive"
