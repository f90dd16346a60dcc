"""What a pool shows while it works: a live table on a terminal, and a line per event elsewhere."""

import logging
import statistics
import time
from collections.abc import Mapping
from typing import Self

from rich.live import Live
from rich.text import Text

from ablate.records.listing import Listed
from ablate.report.runs import describe, failure, runs_table, tally
from ablate.terminal import console, duration, errors

log = logging.getLogger(__name__)

_ORDER = ("running", "failed", "diverged", "queued", "interrupted", "finished")
_LIVE_EVERY_S, _PLAIN_EVERY_S = 0.5, 60.0


class Board:
    def __init__(self, runs: Mapping[str, Listed], at_a_time: int) -> None:
        self.runs, self.at_a_time, self._shown = runs, at_a_time, time.monotonic()
        # It has no thread of its own, since the process forks.
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def __enter__(self) -> Self:
        if console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def ended(self, run: Listed, retry: str = "") -> None:
        if run.status == "failed":
            shown_on = console if self._live.is_started else errors
            shown_on.print(failure(run) + f"\n  {retry}" * bool(retry), style="red")
        elif run.record and not self._live.is_started:
            result = f"at step {run.record.step}" if run.status == "diverged" else f"{run.record.val_loss:.4f}"
            log.info(f"{run.status} {result}  {run.label}")

    def refresh(self) -> None:
        if time.monotonic() - self._shown < (_LIVE_EVERY_S if self._live.is_started else _PLAIN_EVERY_S):
            return
        self._shown = time.monotonic()
        runs = list(self.runs.values())
        footer = tally(runs) + self._time_left(runs)
        if not self._live.is_started:
            log.info(footer)
            return
        room = max(1, console.height - 4)
        if len(runs) > room:
            runs = sorted(runs, key=lambda run: _ORDER.index(run.status))[:room]
        self._live.update(Text("\n", no_wrap=True).join([runs_table(runs), Text(footer)]), refresh=True)

    def _time_left(self, runs: list[Listed]) -> str:
        """Queued runs are taken to last as long as those seen so far."""
        running = (run for run in runs if run.status == "running")
        lines = (describe(run) | {"tokens": run.record.tokens} for run in running if run.record)
        timed = [line for line in lines if line["seconds_left"] is not None]
        if not timed:
            return ""
        lengths = [run.record.seconds for run in runs if run.status == "finished" and run.record]
        lengths = lengths or [line["tokens"] / line["tokens_per_s"] for line in timed]
        queued = sum(run.status == "queued" for run in runs) * statistics.mean(lengths)
        left = [line["seconds_left"] for line in timed]
        return f"; about {duration(max(*left, (sum(left) + queued) / self.at_a_time))} left"
