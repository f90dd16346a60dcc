"""How long a sweep's next runs will take, beside those that it has had. On a ladder they may take many times longer."""

import statistics
from collections.abc import Sequence

from ablate.analysis.contrasts import Cell
from ablate.records.run import RunRecord
from ablate.records.sweep_folder import Arm


class RunLengths:
    """The seconds that each arm's finished runs took."""

    def __init__(self) -> None:
        self._seconds: dict[Cell, list[float]] = {}
        self._flops: dict[Cell, int] = {}

    def note(self, arm: Arm, record: RunRecord | None) -> None:
        if record and record.status == "finished" and record.seconds:
            self._seconds.setdefault(arm.cell, []).append(record.seconds)
            self._flops[arm.cell] = arm.flops

    def in_usual_runs(self, arms: Sequence[Arm]) -> float:
        """One run of each of these arms, counted in runs of the sweep's mean length so far."""
        if not self._seconds:
            return len(arms)
        usual = statistics.fmean(seconds for of_arm in self._seconds.values() for seconds in of_arm)
        return sum(map(self._expected_seconds, arms)) / usual

    def _expected_seconds(self, arm: Arm) -> float:
        """An arm with no runs yet is scaled, by its FLOPs, from the arm whose FLOPs are nearest."""
        if arm.cell in self._seconds:
            return statistics.fmean(self._seconds[arm.cell])
        nearest = min(self._flops, key=lambda cell: abs(self._flops[cell] - arm.flops))
        return statistics.fmean(self._seconds[nearest]) * arm.flops / self._flops[nearest]
