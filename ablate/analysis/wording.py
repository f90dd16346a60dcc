"""The answer to a sweep's question, in a few sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ablate.analysis.findings import ArmFindings, Effect, Findings
from ablate.analysis.metrics import LOSSES
from ablate.analysis.verdict import SIGNED_VERDICTS
from ablate.records.sweep_folder import Final

INTERACTIONS = {
    "better": "do better together than their separate effects add up to",
    "worse": "do worse together than their separate effects add up to",
    "equivalent": "simply add up",
}
_ORDER = ("better", "worse", "equivalent", "unstable", "inconclusive", "withheld")
_MOST_SENTENCES = 8


def answer(findings: Findings) -> str:
    """Each arm's sentence leads with how large its effect is, and says what that means."""
    if not findings.comparisons:
        text = _alone(findings.arms[0], findings.unit)
    else:
        writer = _Writer(findings)
        text = " ".join([*writer.interactions(), *writer.arms(), *writer.trends()])
    return text if findings.metric in LOSSES else f"{findings.title}: {text}"


def at_predicted_rungs(findings: Findings) -> list[str]:
    """A predicted rung is judged by itself, so its verdicts stand apart from the ladder's."""
    if not findings.comparisons:
        return []
    return list(_Writer(findings).at_predicted_rungs())


def about_the_search(findings: Findings, final: Final | None) -> Iterator[str]:
    """The error rate covers one sweep, so the answer says when others have tried ideas against its baseline."""
    tried_here = len({effect.arm for effect in findings.comparisons})
    tried = findings.ideas_tried or 0
    if final and final.caveat:
        yield f"This is the final judgement, on fresh seeds. Its text may not be new, since {final.caveat}."
    elif final:
        yield "This is the final judgement, on fresh seeds and on text that no earlier run was scored on."
    if tried > tried_here > 0:
        has_winner = any(effect.verdict == "better" for effect in [*findings.comparisons, *findings.pooled])
        advice = ", so confirm a winner with --final" if has_winner and not findings.is_final else ""
        yield f"In all, {tried} ideas have been tried against this baseline{advice}."


class _Writer:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self._unit = f" {findings.unit.removeprefix('share ')}"
        self._changes = _changes(findings.arms) if findings.interactions else {}
        self._baseline = "the baseline" if self._changes else findings.comparisons[0].baseline
        self._by_arm: dict[str, list[Effect]] = defaultdict(list)
        self._predicted = {arm.rung for arm in findings.arms if arm.predicted}
        for effect in findings.comparisons:
            if effect.rung not in self._predicted:
                self._by_arm[effect.arm].append(effect)

    def interactions(self) -> Iterator[str]:
        effects = self.findings.interactions
        for effect in effects:
            if effect.verdict in SIGNED_VERDICTS:
                yield f"{effect.label} {INTERACTIONS[effect.verdict]}, by {self._amount(effect)}."
            elif effect.verdict == "equivalent":
                yield f"{effect.label} {INTERACTIONS[effect.verdict]}."
        if effects and all(effect.verdict == "inconclusive" for effect in effects):
            yield "No interaction between the factors is clear."

    def arms(self) -> Iterator[str]:
        pooled = {effect.arm: effect for effect in self.findings.pooled}
        leading = {arm: pooled.get(arm) or min(effects, key=_rank) for arm, effects in self._by_arm.items()}
        judged = sorted((arm for arm in leading if self._was_tried(arm)), key=lambda arm: _rank(leading[arm]))
        for arm in judged[:_MOST_SENTENCES]:
            effects = self._by_arm[arm]
            if len(effects) == 1:
                yield f"{self._clause(effects[0], with_interval=len(judged) == 1)}."
            elif arm in pooled:
                yield from self._over_conditions(pooled[arm], effects, with_interval=len(judged) == 1)
            else:
                yield f"{self._rung_by_rung(effects)}."
        if rest := judged[_MOST_SENTENCES:]:
            counts = {verdict: sum(leading[arm].verdict == verdict for arm in rest) for verdict in _ORDER}
            yield f"The other arms: {', '.join(f'{count} {verdict}' for verdict, count in counts.items() if count)}."
        if left_out := [arm for arm in leading if arm not in judged]:
            yield f"Screening left out {listed(left_out)}."

    def trends(self) -> Iterator[str]:
        """Slopes are outside the verdicts' correction, so only that of an arm that already won or lost is named."""
        moved: dict[tuple[str, str], list[str]] = defaultdict(list)
        conditions = {trend.condition for trend in self.findings.trends}
        for trend in self.findings.trends:
            effects = self._by_arm[trend.arm]
            # A slope that leaves out the rung at which an arm diverged would flatter it.
            is_whole = len(trend.rungs) * len(conditions) == len(effects)
            if trend.interval and is_whole and any(effect.verdict in SIGNED_VERDICTS for effect in effects):
                low, high = trend.interval
                if low > 0 or high < 0:
                    verb = "gain" if (low > 0) == self.findings.higher_is_better else "lose"
                    name = f"{trend.arm} under {trend.condition}" if trend.condition else trend.arm
                    moved["tokens" if trend.against == "tokens" else "parameters", verb].append(name)
        for (growing, verb), names in moved.items():
            yield f"With more {growing}, {listed(names)} {verb if len(names) > 1 else f'{verb}s'} ground."

    def at_predicted_rungs(self) -> Iterator[str]:
        effects = [
            effect for effect in self.findings.comparisons if effect.rung in self._predicted and effect.differences
        ]
        for effect in effects[:_MOST_SENTENCES]:
            yield f"At {effect.rung}, {self._clause(effect)}."

    def _was_tried(self, arm: str) -> bool:
        return not any(found.screened_out for found in self.findings.arms if found.name == arm)

    def _clause(self, effect: Effect, *, with_interval: bool = False) -> str:
        name, against = self._name(effect), self._baseline
        if effect.verdict in SIGNED_VERDICTS:
            clause = f"{name} is {effect.verdict} than {against} by {self._amount(effect)}"
            if with_interval and effect.interval:
                low, high = sorted(map(abs, effect.interval))
                clause += f" (interval {size(low)} to {size(high)})"
            return clause + (", and some of the worse one's runs diverged" if None in effect.differences else "")
        if effect.verdict == "equivalent":
            return f"{name} is equivalent to {against}, within {self._with_unit(self.findings.margin)}"
        if effect.verdict == "unstable":
            return f"{name} against {against} is unstable: {effect.reason}"
        if effect.verdict == "withheld":
            return f"{name} gets no verdict against {against}: {effect.reason}"
        differences = [value for value in effect.differences if value is not None]
        if len(differences) > 2 and (min(differences) > 0 or max(differences) < 0):
            side = "better" if (differences[0] > 0) == self.findings.higher_is_better else "worse"
            least = min(map(abs, differences))
            most = max(map(abs, differences))
            seeds = f"on {len(differences)} of {len(differences)} seeds"
            return (
                f"{name} is {side} than {against} {seeds}, by {size(least)} to {self._with_unit(most)}; {effect.reason}"
            )
        return f"{name} shows no clear difference from {against}, at {self._signed(effect)}; {effect.reason}"

    def _over_conditions(self, pooled: Effect, effects: Sequence[Effect], *, with_interval: bool) -> Iterator[str]:
        kind = "conditions" if any(arm.condition for arm in self.findings.arms) else "rungs"
        yield f"Over the {len(effects)} {kind}, {self._clause(pooled, with_interval=with_interval)}."
        if any(disagreement.arm == pooled.arm for disagreement in self.findings.disagreements):
            yield f"The {kind} disagree: {self._rung_by_rung(effects)}."
        elif pooled.verdict in ("unstable", "withheld"):
            yield f"One by one, {self._rung_by_rung(effects)}."

    def _rung_by_rung(self, effects: Sequence[Effect]) -> str:
        name = self._name(effects[0])
        verdicts = {effect.verdict for effect in effects}
        if verdicts in ({"better"}, {"worse"}) and not self.findings.disagreements:
            sizes = [abs(effect.difference or 0) for effect in effects]
            amount = f"{size(min(sizes))} to {self._with_unit(max(sizes))}"
            return f"{name} is {effects[0].verdict} than {self._baseline} at every rung, by {amount}"
        return f"{name} against {self._baseline} is {', '.join(map(self._at_a_rung, effects))}"

    def _at_a_rung(self, effect: Effect) -> str:
        if effect.verdict in SIGNED_VERDICTS:
            return f"{effect.verdict} by {self._amount(effect)} at {effect.rung}"
        if effect.verdict == "inconclusive":
            return f"unclear ({self._signed(effect)}) at {effect.rung}"
        return f"{'without a verdict' if effect.verdict == 'withheld' else effect.verdict} at {effect.rung}"

    def _name(self, effect: Effect) -> str:
        return listed([self._changes.get(effect.arm, effect.arm)])

    def _amount(self, effect: Effect) -> str:
        return self._with_unit(abs(effect.difference or 0))

    def _signed(self, effect: Effect) -> str:
        return f"{'-' if (effect.difference or 0) < 0 else '+'}{self._amount(effect)}"

    def _with_unit(self, value: float) -> str:
        """The unit is named with the first figure alone."""
        text, self._unit = f"{size(value)}{self._unit}", ""
        return text


def _rank(effect: Effect) -> tuple[int, float]:
    return _ORDER.index(effect.verdict), -abs(effect.difference or 0)


def _changes(arms: Sequence[ArmFindings]) -> dict[str, str]:
    """For each arm of a factorial, the factors that it moves. Its name has all of them, too many for a sentence."""
    baseline = next(arm.factors for arm in arms if arm.baseline)
    return {
        arm.name: " with ".join(
            f"{factor}={level}" for factor, level in arm.factors.items() if baseline[factor] != level
        )
        for arm in arms
    }


def size(value: float) -> str:
    """Two significant digits, written out."""
    if value >= 10:
        return f"{value:,.0f}"
    return np.format_float_positional(value, 2, fractional=False, trim="0" if value else "-")


def _alone(arm: ArmFindings, unit: str) -> str:
    if arm.tuning and arm.tuning.best:
        edge = ", which is on the edge of the grid" if arm.tuning.edge else ""
        best = f"Its lowest loss is at a learning rate of {arm.tuning.best:g}{edge}."
        return f"There is one arm, so nothing to compare. {best}"
    spread = f", with a standard deviation of {arm.sd:.4f} over {len(arm.runs)} seeds" if arm.sd is not None else ""
    result = f" It reaches {arm.mean:.4f} {unit}{spread}." if arm.mean is not None else ""
    return f"There is one arm, so nothing to compare.{result}"


def listed(names: Sequence[str], most: int = 6) -> str:
    """A name that could be read as two is quoted."""
    names = [f"“{name}”" if " and " in name or ", " in name else name for name in names]
    names = [*names[: most - 1], f"{len(names) - most + 1} more"] if len(names) > most else names
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def signed(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:+,.0f}" if abs(value) >= 100 else f"{value:+.4f}"


def span(interval: tuple[float, float] | None) -> str:
    return "" if interval is None else f"{signed(interval[0])} to {signed(interval[1])}"
