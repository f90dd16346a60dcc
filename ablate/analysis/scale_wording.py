"""The answer's sentences about scale."""

from collections.abc import Iterator, Sequence

from ablate.analysis.findings import Bound, Effect, Factor, Multiplier, MultiplierTrend, Scale
from ablate.analysis.verdict import SIGNED_VERDICTS
from ablate.analysis.wording import listed
from ablate.records.sweep_folder import labelled

_MOST_ARMS = 8
_SAME = 0.03  # two factors this near are not both named


def about_worth(scale: Scale) -> Iterator[str]:
    by_arm: dict[tuple[str, str], list[Multiplier]] = {}
    for multiplier in scale.multipliers:
        by_arm.setdefault((multiplier.arm, multiplier.condition), []).append(multiplier)
    trends = {(trend.arm, trend.condition): trend for trend in scale.trends}
    for key, rungs in list(by_arm.items())[:_MOST_ARMS]:
        yield from _of_an_arm(rungs, trends.get(key))


def about_transfers(scale: Scale) -> Iterator[str]:
    if failed := [labelled(transfer.arm, transfer.rungs[1]) for transfer in scale.transfers if not transfer.held]:
        yield f"The learning rate did not transfer for {listed(failed)}, so it was tuned afresh from there up."
    if too_far := [labelled(transfer.arm, rung) for transfer in scale.transfers for rung in transfer.not_reached]:
        yield f"The check of the learning rate does not reach as far as {listed(too_far)}, so it was tuned there."


def _of_an_arm(rungs: Sequence[Multiplier], trend: MultiplierTrend | None) -> Iterator[str]:
    """The sentences are about the largest rung that has a multiplier."""
    largest = next((rung for rung in reversed(rungs) if rung.per_flop), rungs[-1])
    name = listed([largest.arm])
    if largest.per_flop_bound:
        worth = bounded(largest.per_flop_bound)
        yield f"{labelled(name, largest.rung)} is worth {worth} the compute, too far off for a closer figure."
        return
    if largest.per_flop is None or largest.per_run is None:
        yield f"{labelled(name, largest.rung)} gets no worth in compute: {largest.reason}."
        return
    if largest.per_flop.interval == (None, None):
        yield f"{labelled(name, largest.rung)} has no clear worth in compute, since the baseline's curve is too noisy."
        return
    worth = f"{largest.per_flop.value:.2f}x the compute ({between(largest.per_flop)})"
    text = f"{labelled(name, largest.rung)} is worth {worth}"
    if abs(largest.per_run.value / largest.per_flop.value - 1) > _SAME:
        text += f", or {largest.per_run.value:.2f}x run for run"
    if largest.per_second and largest.step_time:
        when = _by_side(largest.step_time, "after its slower step", "with its faster step", "on the clock")
        text += f", and {largest.per_second.value:.2f}x {when}"
    yield f"{text}."
    if trend:
        course = _by_side(trend.per_tenfold, "grows", "shrinks", "shows no clear trend")
        amount = f"{trend.per_tenfold.value:.2f}x for each tenfold of compute ({between(trend.per_tenfold)})"
        yield f"That {course} with scale: {amount}."


def _by_side(factor: Factor, above: str, below: str, unclear: str) -> str:
    """The words for an interval that lies above 1, below it, or around it."""
    low, high = factor.interval
    if low is not None and low > 1:
        return above
    return below if high is not None and high < 1 else unclear


def about_predictions(scale: Scale, comparisons: Sequence[Effect]) -> Iterator[str]:
    of_unsure_sign = {(effect.arm, effect.rung) for effect in comparisons if effect.verdict not in SIGNED_VERDICTS}
    for rung in dict.fromkeys(prediction.rung for prediction in scale.predictions):
        made = [
            prediction
            for prediction in scale.predictions
            if prediction.rung == rung and prediction.difference is not None
        ]
        if judged := [prediction for prediction in made if prediction.difference_held is not None]:
            signs = sum(bool(prediction.sign_held) for prediction in judged)
            intervals = sum(bool(prediction.difference_held) for prediction in judged)
            late = (
                ""
                if all(prediction.is_blind for prediction in judged)
                else " They were made after runs of that rung had begun."
            )
            yield (
                f"Of the differences predicted for {rung}, {signs} of {len(judged)} had the right sign, and "
                f"{intervals} of {len(judged)} intervals held.{late}"
            )
            if unsure := [prediction.arm for prediction in judged if (prediction.arm, rung) in of_unsure_sign]:
                yield f"The measured sign is itself not certain for {listed(unsure)}."
        elif made:
            yield f"The predictions for {rung} are stored, and that rung has no results yet."


def bounded(bound: Bound) -> str:
    return f"{bound.side} {bound.value:.2f}x"


def between(factor: Factor) -> str:
    low, high = factor.interval
    if low is None:
        return "with no bound within the data" if high is None else f"at most {high:.2f}"
    return f"at least {low:.2f}" if high is None else f"{low:.2f} to {high:.2f}"
