from types import SimpleNamespace

import pytest

from ablate.analysis.findings import Effect, Trend
from ablate.analysis.wording import along_ladder, answer

RUNGS = ["small", "large", "huge"]


def effects(arm, *verdicts, baseline="base"):
    blank = dict.fromkeys(["difference", "interval", "p_value", "seeds_needed"])
    return [
        Effect(arm=arm, rung=rung, baseline=baseline, verdict=verdict, reason="", seeds=5, differences=[], **blank)
        for rung, verdict in zip(RUNGS, verdicts, strict=False)
    ]


def test_a_ladder_is_answered_rung_by_rung_after_the_arms_that_never_change():
    comparisons = effects("a", "better", "worse") + effects("b", "worse", "worse") + effects("c", "better", "unstable")
    assert answer([], comparisons, [], "nats") == (
        "At every rung, b is worse than base. At small, a and c are each better than base. "
        "At large, a is worse than base; c against base has runs that diverged."
    )


def test_a_name_that_could_be_read_as_two_is_quoted():
    comparisons = [effects(arm, "worse")[0] for arm in ("deep and narrow", "wide, shallow", "standard")]
    assert answer([], comparisons, [], "nats") == (
        "At small, “deep and narrow”, “wide, shallow” and standard are each worse than base."
    )


def test_a_factorial_on_a_ladder_leads_with_its_interactions():
    comparisons = effects("x=1 y=0", "worse", "worse", baseline="x=0 y=0")
    arms = [SimpleNamespace(name=f"x={x} y=0", baseline=not x, factors={"x": str(x), "y": "0"}) for x in (0, 1)]
    assert answer(arms, comparisons, effects("x=1 and y=1", "inconclusive", "equivalent"), "nats") == (
        "x=1 and y=1 at large simply add up. At every rung, x=1 is worse than the baseline."
    )


@pytest.mark.parametrize(
    ("verdicts", "interval", "higher_is_better", "expected"),
    [
        (["inconclusive", "worse"], (0.1, 0.2), False, " With more tokens, a loses ground."),
        (["worse", "worse"], (-0.2, -0.1), False, " With more tokens, a gains ground."),
        (["better", "better"], (0.1, 0.2), True, " With more tokens, a gains ground."),
        (["better", "better"], (-0.2, -0.1), True, " With more tokens, a loses ground."),
        (["worse", "worse"], (-0.1, 0.2), False, ""),
        (["inconclusive", "equivalent"], (0.1, 0.2), False, ""),
        (["better", "better", "unstable"], (-0.2, -0.1), False, ""),
    ],
)
def test_a_slope_is_named_only_if_it_is_clear_and_whole_and_backs_a_verdict(
    verdicts, interval, higher_is_better, expected
):
    trend = Trend(arm="a", against="tokens", x=[1, 10], rungs=RUNGS[:2], slope=sum(interval) / 2, interval=interval)
    assert along_ladder([trend], effects("a", *verdicts), higher_is_better) == expected
