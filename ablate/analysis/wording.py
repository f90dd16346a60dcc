"""The answer to a sweep's question, in a sentence."""

import re
from collections.abc import Sequence

from ablate.analysis.findings import ArmFindings, Effect
from ablate.records.sweep import labelled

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
    if interactions and all(it.verdict == "inconclusive" for it in interactions):
        clauses = ["It cannot be told yet whether the factors interact"]
    against = "the baseline" if interactions else baseline
    for verdict, phrases in _PHRASES.items():
        alike = [it for it in comparisons if it.verdict == verdict]
        named = (labelled(_changes(it) if interactions else it.arm, _rung(it, comparisons)) for it in alike)
        if names := list(dict.fromkeys(named)):
            clauses.append(f"{listed(names)} {phrases[len(names) > 1].format(against)}")
    return "; ".join(clauses) + "."


def _changes(effect: Effect) -> str:
    """A factorial's arm is named by all its factors, which a sentence cannot carry."""
    ours, theirs = (re.split(r" (?=\S+=)", name) for name in (effect.arm, effect.baseline))
    return " with ".join(factor for factor in ours if factor not in theirs)


def _rung(effect: Effect, comparisons: Sequence[Effect]) -> str:
    verdicts = [it.verdict for it in comparisons if it.arm == effect.arm]
    return "every rung" if len(verdicts) > 1 and len(set(verdicts)) == 1 else effect.rung


def _alone(arm: ArmFindings, unit: str) -> str:
    if arm.tuning and arm.tuning.best:
        edge = ", which is on the edge of the grid" if arm.tuning.edge else ""
        return f"There is one arm, so nothing to compare. Its lowest loss is at a rate of {arm.tuning.best:g}{edge}."
    spread = f", with a standard deviation of {arm.sd:.4f} over {len(arm.runs)} seeds" if arm.sd is not None else ""
    result = f" It reaches {arm.mean:.4f} {unit}{spread}." if arm.mean is not None else ""
    return f"There is one arm, so nothing to compare.{result}"


def listed(names: Sequence[str], most: int = 6) -> str:
    names = [*names[: most - 1], f"{len(names) - most + 1} more"] if len(names) > most else names
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def signed(value: float | None) -> str:
    return "" if value is None else f"{value:+,.0f}" if abs(value) >= 100 else f"{value:+.4f}"


def span(interval: tuple[float, float] | None) -> str:
    return "" if interval is None else f"{signed(interval[0])} to {signed(interval[1])}"
