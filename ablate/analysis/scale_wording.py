"""The answer's sentences about scale."""

from collections.abc import Iterator, Sequence

from ablate.analysis.findings import Factor, Multiplier, MultiplierTrend, Scale
from ablate.analysis.wording import listed
from ablate.records.sweep_folder import labelled

_MOST_ARMS = 8
_SAME = 0.03  # two factors this near are not both named


def sentences(scale: Scale) -> Iterator[str]:
    by_arm: dict[tuple[str, str], list[Multiplier]] = {}
    for multiplier in scale.multipliers:
        by_arm.setdefault((multiplier.arm, multiplier.condition), []).append(multiplier)
    trends = {(trend.arm, trend.condition): trend for trend in scale.trends}
    for key, rungs in list(by_arm.items())[:_MOST_ARMS]:
        yield from _of_an_arm(rungs, trends.get(key))
    if failed := [labelled(own.arm, own.rungs[1]) for own in scale.transfers if not own.held]:
        yield f"The learning rate did not transfer for {listed(failed)}, so it was tuned afresh from there up."
    if too_far := [labelled(own.arm, rung) for own in scale.transfers for rung in own.not_reached]:
        yield f"The check of the learning rate does not reach as far as {listed(too_far)}, so it was tuned there."
    yield from _of_predictions(scale)


def _of_an_arm(rungs: Sequence[Multiplier], trend: MultiplierTrend | None) -> Iterator[str]:
    """Of the largest rung that has a multiplier."""
    own = next((rung for rung in reversed(rungs) if rung.per_flop), rungs[-1])
    name = listed([own.arm])
    if own.per_flop is None or own.per_run is None:
        yield f"{labelled(name, own.rung)} gets no worth in compute: {own.reason}."
        return
    text = f"{labelled(name, own.rung)} is worth {own.per_flop.value:.2f}x the compute ({between(own.per_flop)})"
    if abs(own.per_run.value / own.per_flop.value - 1) > _SAME:
        text += f", or {own.per_run.value:.2f}x run for run"
    if own.per_second and own.step_time:
        low, high = own.step_time.interval
        when = (
            "after its slower step" if (low or 0) > 1 else "with its faster step" if (high or 1) < 1 else "on the clock"
        )
        text += f", and {own.per_second.value:.2f}x {when}"
    yield f"{text}."
    if trend:
        low, high = trend.per_tenfold.interval
        course = "grows" if (low or 0) > 1 else "shrinks" if (high or 1) < 1 else "shows no clear trend"
        amount = f"{trend.per_tenfold.value:.2f}x for each tenfold of compute ({between(trend.per_tenfold)})"
        yield f"That {course} with scale: {amount}."


def _of_predictions(scale: Scale) -> Iterator[str]:
    for rung in dict.fromkeys(own.rung for own in scale.predictions):
        made = [own for own in scale.predictions if own.rung == rung and own.difference is not None]
        if judged := [own for own in made if own.difference_held is not None]:
            signs, intervals = (
                sum(bool(own.sign_held) for own in judged),
                sum(bool(own.difference_held) for own in judged),
            )
            late = "" if all(own.is_blind for own in judged) else " They were made after runs of that rung had begun."
            yield (
                f"Of the differences predicted for {rung}, {signs} of {len(judged)} had the right sign, and "
                f"{intervals} of {len(judged)} intervals held.{late}"
            )
        elif made:
            yield f"The predictions for {rung} are stored, and that rung has no results yet."


def between(factor: Factor) -> str:
    low, high = factor.interval
    if low is None:
        return "with no bound within the data" if high is None else f"at most {high:.2f}"
    return f"at least {low:.2f}" if high is None else f"{low:.2f} to {high:.2f}"
