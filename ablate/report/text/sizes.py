"""What the answer says about the arms' sizes. A larger arm may win by its size alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ablate.report.text.words import listed
from ablate.store.report import ArmReport, Report
from ablate.store.sizes import have_other_tables
from ablate.terminal import count

_UNEQUAL = 0.02  # the most that matching leaves
_OTHER_COMPUTE = 0.1
_MOST_TOTALS = 4


class _Pair(NamedTuple):
    arm: ArmReport
    baseline: ArmReport

    def gap(self, key: str) -> float:
        return float(getattr(self.arm, key) / getattr(self.baseline, key) - 1)


def about_sizes(report: Report) -> Iterator[str]:
    baselines = {arm.rung: arm for arm in report.arms if arm.baseline and arm.params}
    arms = [arm for arm in report.arms if arm.params and not arm.screened_out and arm.rung in baselines]
    pairs = [_Pair(arm, baselines[arm.rung]) for arm in arms]
    if report.match == "none" and report.design != "multirun":  # whose verdicts are withheld for that
        for pair in _furthest(pairs, "params_non_embedding", _UNEQUAL)[:1]:
            amount = _more_or_fewer(pair.gap("params_non_embedding"))
            yield f"The arms were not matched: {_name(pair)} has {amount} non-embedding parameters."
    if unequal := _furthest(pairs, "params", _UNEQUAL):
        yield _totals(unequal)
    if report.match == "params":  # a table takes no FLOPs, and the FFN that was traded for it does
        traded = [pair for pair in pairs if have_other_tables(*pair)]
        for pair in _furthest(traded, "flops_per_token", _OTHER_COMPUTE)[:1]:
            amount = _more_or_fewer(pair.gap("flops_per_token"))
            yield f"With its tables counted and its parameters matched, {_name(pair)} takes {amount} FLOPs per token."


def _furthest(pairs: Sequence[_Pair], key: str, least: float) -> list[_Pair]:
    """Each arm that is further than `least` from its baseline, at the rung where it is furthest. The furthest first."""
    by_arm: dict[str, _Pair] = {}
    for pair in sorted(pairs, key=lambda pair: -abs(pair.gap(key))):
        if abs(pair.gap(key)) > least:
            by_arm.setdefault(pair.arm.name, pair)
    return list(by_arm.values())


def _totals(pairs: Sequence[_Pair]) -> str:
    clauses = [
        f"{listed([arm.label])} has {count(arm.params or 0)} against the baseline's {count(baseline.params or 0)}"
        for arm, baseline in pairs[:_MOST_TOTALS]
    ]
    others = " The table of costs has the other arms." if len(pairs) > _MOST_TOTALS else ""
    return f"Total parameters differ: {'; '.join(clauses)}.{others}"


def _name(pair: _Pair) -> str:
    return listed([pair.arm.name])


def _more_or_fewer(gap: float) -> str:
    return f"{abs(gap):.0%} {'more' if gap > 0 else 'fewer'}"
