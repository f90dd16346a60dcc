"""What moved first in a run that went wrong, what that points to, and where it left a healthy run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ablate.records.measures import LAYER_SIGNALS, by_layer, without_skipped
from ablate.records.run import Row, RunRecord
from ablate.records.signs import Event, Finding, OddBatch, find_events, first_sign

_APART = 4  # times the other run's value


@dataclass(frozen=True)
class Diagnosis:
    events: list[Event]  # earliest first
    departures: list[Event] = field(default_factory=list)  # from the other run

    @property
    def first(self) -> Event | None:
        return first_sign(self.events)

    @property
    def unhealthy_from(self) -> int | None:
        return self.first.began if self.first else None

    @property
    def spike(self) -> Event | None:
        """The first sudden event, whose batch is worth reading."""
        return next((event for event in self.events if event.sudden), None)

    @property
    def finding(self) -> Finding:
        return self.first.points_to if self.first else "nothing_unusual"


def diagnose(record: RunRecord, rows: Sequence[Row], against: Sequence[Row] | None, odd_batch: OddBatch) -> Diagnosis:
    departures = list(_departures(without_skipped(rows), without_skipped(against))) if against else []
    departures.sort(key=lambda event: event.step)
    return Diagnosis(find_events(record, rows, odd_batch), departures)


def _departures(rows: Sequence[Row], against: Sequence[Row]) -> Iterator[Event]:
    """Where a signal leaves the other run's, and mostly stays away."""
    for signal in LAYER_SIGNALS:
        (steps, layers, ours) = by_layer(rows, signal)
        (their_steps, their_layers, theirs) = by_layer(against, signal)
        steps, our_rows, their_rows = np.intersect1d(steps, their_steps, return_indices=True)
        shared, our_columns, their_columns = np.intersect1d(layers, their_layers, return_indices=True)
        if not (len(steps) and len(shared)):
            continue
        our_sizes = abs(ours[np.ix_(our_rows, our_columns)]) + 1e-12
        their_sizes = abs(theirs[np.ix_(their_rows, their_columns)]) + 1e-12
        ratios = our_sizes / their_sizes
        gaps = np.nan_to_num(abs(np.log(ratios)))
        apart = gaps.max(1) > math.log(_APART)
        row = next((row for row in np.flatnonzero(apart) if apart[row:].mean() > 0.5), None)
        if row is not None:
            column = int(gaps[row].argmax())
            text = f"{signal} was {ratios[row, column]:.2g} times the other run's"
            yield Event(int(steps[row]), signal, int(shared[column]), text, "unknown")
