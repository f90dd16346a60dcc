"""The answer to a sweep's question, in a sentence."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ablate.analysis.findings import ArmFindings, Effect, Trend

_PHRASES = {
    "better": ("is better than {}", "are each better than {}"),
    "worse": ("is worse than {}", "are each worse than {}"),
    "equivalent": ("is equivalent to {}", "are each equivalent to {}"),
    "unstable": ("against {} has runs that diverged", "against {} have runs that diverged"),
    "inconclusive": ("cannot be told from {} yet", "cannot be told from {} yet"),
    "withheld": ("gets no verdict against {}", "get no verdict against {}"),
}
INTERACTIONS = {
    "better": "do better together than their separate effects add up to",
    "worse": "do worse together than their separate effects add up to",
    "equivalent": "simply add up",
}


def answer(
    arms: Sequence[ArmFindings], comparisons: Sequence[Effect], interactions: Sequence[Effect], unit: str
) -> str:
    if not comparisons:
        return _alone(arms[0], unit)
    baseline = comparisons[0].baseline
    if len(comparisons) == 1:
        (only,) = comparisons
        sentence = f"{only.label} {_PHRASES[only.verdict][0].format(baseline)}"
        if only.interval and only.verdict != "withheld":
            sentence += f": {signed(only.difference)} {unit} (interval {span(only.interval)})"
        return sentence + (f"; {only.reason}." if only.verdict in ("unstable", "inconclusive", "withheld") else ".")
    clauses = [f"{e.label} {INTERACTIONS[e.verdict]}" for e in interactions if e.verdict in INTERACTIONS]
    if interactions and all(interaction.verdict == "inconclusive" for interaction in interactions):
        clauses = ["It cannot be told yet whether the factors interact"]
    sentences = []
    for rung, effects in _by_rung(comparisons).items():
        verdicts = "; ".join(_verdicts(effects, _changes(arms) if interactions else {}))
        sentences.append(f"At {rung}, {verdicts}" if rung else verdicts)
    lead = ["; ".join(clauses)] if clauses else []
    return (". " if comparisons[0].rung else "; ").join([*lead, *sentences]) + "."


def along_ladder(trends: Sequence[Trend], comparisons: Sequence[Effect], higher_is_better: bool) -> str:
    """Slopes are outside the verdicts' correction, so only that of an arm that already won or lost is named."""
    verdicts = _verdicts_by_arm(comparisons)
    moved: dict[str, list[str]] = defaultdict(list)
    for trend in trends:
        own = verdicts[trend.arm]
        # A slope that leaves out the rung at which an arm diverged would flatter it.
        if trend.interval and len(trend.rungs) == len(own) and {"better", "worse"} & set(own):
            low, high = trend.interval
            if low > 0 or high < 0:
                moved["gain" if (low > 0) == higher_is_better else "lose"].append(trend.arm)
    if not moved:
        return ""
    clauses = (f"{listed(names)} {verb if names[1:] else f'{verb}s'} ground" for verb, names in moved.items())
    return f" With more {'tokens' if trends[0].against == 'tokens' else 'parameters'}, {'; '.join(clauses)}."


def _verdicts_by_arm(comparisons: Sequence[Effect]) -> dict[str, list[str]]:
    verdicts: dict[str, list[str]] = defaultdict(list)
    for effect in comparisons:
        verdicts[effect.arm].append(effect.verdict)
    return verdicts


def _by_rung(comparisons: Sequence[Effect]) -> dict[str, list[Effect]]:
    """Arms that fare alike all along a ladder come first."""
    alike = {arm for arm, own in _verdicts_by_arm(comparisons).items() if len(own) > 1 and len(set(own)) == 1}
    groups: dict[str, list[Effect]] = defaultdict(list)
    for effect in sorted(comparisons, key=lambda effect: effect.arm not in alike):
        groups["every rung" if effect.arm in alike else effect.rung].append(effect)
    return groups


def _verdicts(effects: Sequence[Effect], changes: Mapping[str, str]) -> Iterator[str]:
    against = "the baseline" if changes else effects[0].baseline
    for verdict, phrases in _PHRASES.items():
        named = (changes.get(effect.arm, effect.arm) for effect in effects if effect.verdict == verdict)
        if names := list(dict.fromkeys(named)):
            yield f"{listed(names)} {phrases[len(names) > 1].format(against)}"


def _changes(arms: Sequence[ArmFindings]) -> dict[str, str]:
    """For each arm of a factorial, the factors that it moves. Its name has all of them, too many for a sentence."""
    baseline = next(arm.factors for arm in arms if arm.baseline)
    return {
        arm.name: " with ".join(
            f"{factor}={level}" for factor, level in arm.factors.items() if baseline[factor] != level
        )
        for arm in arms
    }


def _alone(arm: ArmFindings, unit: str) -> str:
    if arm.tuning and arm.tuning.best:
        edge = ", which is on the edge of the grid" if arm.tuning.edge else ""
        return f"There is one arm, so nothing to compare. Its lowest loss is at a rate of {arm.tuning.best:g}{edge}."
    spread = f", with a standard deviation of {arm.sd:.4f} over {len(arm.runs)} seeds" if arm.sd is not None else ""
    result = f" It reaches {arm.mean:.4f} {unit}{spread}." if arm.mean is not None else ""
    return f"There is one arm, so nothing to compare.{result}"


def listed(names: Sequence[str], most: int = 6) -> str:
    """A name that could be read as two is quoted."""
    names = [f"“{name}”" if " and " in name or ", " in name else name for name in names]
    names = [*names[: most - 1], f"{len(names) - most + 1} more"] if len(names) > most else names
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def signed(value: float | None) -> str:
    return "" if value is None else f"{value:+,.0f}" if abs(value) >= 100 else f"{value:+.4f}"


def span(interval: tuple[float, float] | None) -> str:
    return "" if interval is None else f"{signed(interval[0])} to {signed(interval[1])}"
