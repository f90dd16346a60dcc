"""What moved first in a run that went wrong, and what that points to. docs/measurements.md has the thresholds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ablate.records.measures import LAYER_SIGNALS, SPIKE_SD, by_layer, without_skipped
from ablate.records.run import Row, RunRecord

Finding = Literal[
    "nothing_unusual", "attention_logits", "vanishing_gradient", "output_logits", "activations", "bad_batch", "unknown"
]
OddBatch = Callable[[int], bool | None]  # whether a step's batch is unusual in itself; None: the data is gone

# Wortsman et al. 2023 found that logits of 1e3 hurt, and that every run above 1e4 diverged.
_LOGIT_MOVES, _LOGIT_HURTS, _COLLAPSED_ENTROPY = 100, 1000, 0.05
_GRADIENT_FADES, _GRADIENT_GONE = 0.05, 0.01  # the first layer's norm, over the largest layer's
_HUGE_STREAM = 1e4
_LOSS_RISE, _GRADIENT_JUMP = 0.5, 20
_SETTLING, _MEMORY = 10, 50  # steps
_APART = 4  # times the other run's value


@dataclass(frozen=True)
class Event:
    step: int
    signal: str
    layer: int | None
    text: str
    points_to: Finding
    sudden: bool = False


@dataclass(frozen=True)
class Diagnosis:
    events: list[Event]  # earliest first
    departures: list[Event] = field(default_factory=list)  # from the other run

    @property
    def first(self) -> Event | None:
        """A hard batch that a run shrugs off explains nothing that comes long after it."""
        lasting = [event for event in self.events if event.points_to != "bad_batch"]
        near = [event for event in self.events if not lasting or event.step >= lasting[0].step - _MEMORY]
        return near[0] if near else None

    @property
    def spike(self) -> Event | None:
        """The first sudden one, whose batch is worth reading."""
        return next((event for event in self.events if event.sudden), None)

    @property
    def finding(self) -> Finding:
        return self.first.points_to if self.first else "nothing_unusual"


def diagnose(record: RunRecord, rows: Sequence[Row], against: Sequence[Row] | None, odd_batch: OddBatch) -> Diagnosis:
    of_weights = [
        *_logits(rows),
        *_gradient_flow(without_skipped(rows)),
        *_log_z(rows, record.vocab_size),
        *_stream(rows),
    ]
    spikes = list(_spikes(rows, odd_batch))
    events = of_weights + spikes + list(_endings(record, rows, {event.step for event in spikes}))
    # A probe sees a change up to one period late, so it still comes before a loss that moved since the last probe.
    probed = [0, *by_layer(rows, "grad_norm")[0]]
    began = {event: max(step for step in probed if step < event.step) + 1 for event in of_weights}
    events.sort(key=lambda event: began.get(event, event.step))
    departures = list(_departures(without_skipped(rows), without_skipped(against))) if against else []
    departures.sort(key=lambda event: event.step)
    return Diagnosis(events, departures)


def _first(steps: np.ndarray, layers: list[int], values: np.ndarray, above: float) -> tuple[int, int, float]:
    """The step, layer and value where a signal first passes a level."""
    row = int(np.argmax((values > above).any(1)))
    column = int(np.nanargmax(values[row]))
    return int(steps[row]), layers[column], float(values[row, column])


def _logits(rows: Sequence[Row]) -> Iterator[Event]:
    steps, layers, logits = by_layer(rows, "max_logit")
    collapsed = (logits > _LOGIT_MOVES) & (by_layer(rows, "attention_entropy")[2] < _COLLAPSED_ENTROPY)
    if (logits > _LOGIT_HURTS).any() or collapsed.any():
        step, layer, value = _first(steps, layers, logits, _LOGIT_MOVES)
        highest = layers[int(np.nanargmax(logits)) % len(layers)]
        peak = f"the run's peak was {np.nanmax(logits):,.0f}, in layer {highest}"
        text = f"the largest attention logit reached {value:,.0f}; {peak}"
        yield Event(step, "max_logit", layer, text, "attention_logits")


def _gradient_flow(rows: Sequence[Row]) -> Iterator[Event]:
    steps, layers, norms = by_layer(rows, "grad_norm")
    good = np.isfinite(norms).all(1) & norms.any(1)
    if not good.any():
        return
    share = norms[good, 0] / norms[good].max(1)
    if (late := float(np.median(share[-max(1, len(share) // 3) :]))) < _GRADIENT_GONE:
        at = int(np.argmax(share < _GRADIENT_FADES))
        text = f"the first layer's gradient fell to {share[at]:.2g} of the largest layer's, and later to {late:.1g}"
        yield Event(int(steps[good][at]), "grad_norm", layers[0], text, "vanishing_gradient")


def _log_z(rows: Sequence[Row], vocab_size: int) -> Iterator[Event]:
    usual = math.log(vocab_size)
    for row in rows:
        if (value := row.get("probe/log_z")) is not None and abs(value - usual) > 20:
            yield Event(
                row["step"], "log_z", None, f"mean log Z drifted to {value:.0f}, from {usual:.0f}", "output_logits"
            )
            return


def _stream(rows: Sequence[Row]) -> Iterator[Event]:
    steps, layers, sizes = by_layer(rows, "residual_rms")
    if (sizes > _HUGE_STREAM).any():
        step, layer, value = _first(steps, layers, sizes, _HUGE_STREAM)
        yield Event(step, "residual_rms", layer, f"the residual stream's RMS reached {value:,.0f}", "activations")


def _spikes(rows: Sequence[Row], odd_batch: OddBatch) -> Iterator[Event]:
    """Against the recent median and spread, which one earlier spike does not move."""
    loss, norm = (np.array([row[key] for row in rows], dtype=float) for key in ("train/loss", "train/grad_norm"))
    quiet_from = _SETTLING
    for at in range(_SETTLING, len(rows)):
        if at < quiet_from:
            continue
        recent, level = slice(max(0, at - _MEMORY), at), np.median(loss[at - _SETTLING : at])
        spread = 1.4826 * np.median(abs(np.diff(loss[recent]))) / math.sqrt(2)
        if (rise := loss[at] - level) > max(_LOSS_RISE, SPIKE_SD * spread):
            # One update that overshoots looks the same in the curves, so the batch itself has to be odd too.
            alone = at + 1 < len(rows) and max(loss[at - 1], loss[at + 1]) - level < rise / 2
            odd = odd_batch(at + 1)
            text = f"the loss jumped from {level:.2f} to {loss[at]:.2f}"
            if alone:
                text += " for this step alone"
            text += {True: ", on an unusual batch", False: ", on a batch that looks ordinary", None: ""}[odd]
            yield Event(at + 1, "loss", None, text, "bad_batch" if odd else "unknown", sudden=True)
            quiet_from = at + (2 if alone else _SETTLING)
        elif norm[at] > _GRADIENT_JUMP * (usual := np.nanmedian(norm[recent])):
            text = f"the gradient norm jumped from {usual:.3g} to {norm[at]:.3g}"
            yield Event(at + 1, "grad_norm", None, text, "unknown", sudden=True)
            quiet_from = at + _MEMORY


def _endings(record: RunRecord, rows: Sequence[Row], noted: set[int]) -> Iterator[Event]:
    if record.divergence == "non_finite":
        yield Event(len(rows), "loss", None, "the loss or the gradient stopped being finite", "unknown", sudden=True)
    if record.divergence == "unigram":
        text = f"it ended at {rows[-1]['val/loss']:.2f}, and a unigram model has {record.unigram_loss:.2f}"
        yield Event(len(rows), "loss", None, text, "unknown")
    if not (record.divergence or noted) and (step := record.first_sign_of_divergence) and step <= len(rows):
        yield Event(step, "loss", None, "the loss or the gradient rose well above its running mean", "unknown")


def _departures(rows: Sequence[Row], against: Sequence[Row]) -> Iterator[Event]:
    """Where a signal leaves the other run's, and mostly stays away."""
    for signal in LAYER_SIGNALS:
        (steps, layers, ours), (their_steps, their_layers, theirs) = by_layer(rows, signal), by_layer(against, signal)
        steps, *at = np.intersect1d(steps, their_steps, return_indices=True)
        shared, *of = np.intersect1d(layers, their_layers, return_indices=True)
        if not (len(steps) and len(shared)):
            continue
        ratios = (abs(ours[np.ix_(at[0], of[0])]) + 1e-12) / (abs(theirs[np.ix_(at[1], of[1])]) + 1e-12)
        gaps = np.nan_to_num(abs(np.log(ratios)))
        apart = gaps.max(1) > math.log(_APART)
        for row in [row for row in np.flatnonzero(apart) if apart[row:].mean() > 0.5][:1]:
            column = int(gaps[row].argmax())
            text = f"{signal} was {ratios[row, column]:.2g} times the other run's"
            yield Event(int(steps[row]), signal, int(shared[column]), text, "unknown")
