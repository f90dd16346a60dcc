"""What a pool shows while it works: a live table on a terminal, and a line per event elsewhere."""

import logging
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
    def __init__(self, runs: Mapping[str, Listed], work: Mapping[str, int], at_a_time: int) -> None:
        """`work` is each run's size, in any unit that its time grows with."""
        self.runs, self.work, self.at_a_time, self._shown = runs, work, at_a_time, time.monotonic()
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
        footer = tally(runs) + self._time_left()
        if not self._live.is_started:
            log.info(footer)
            return
        room = max(1, console.height - 4)
        if len(runs) > room:
            runs = sorted(runs, key=lambda run: _ORDER.index(run.status))[:room]
        self._live.update(Text("\n", no_wrap=True).join([runs_table(runs), Text(footer)]), refresh=True)

    def _time_left(self) -> str:
        """Queued runs are taken to go at the pace of those that have finished, or until then of those that run."""
        left, running, finished = [], {}, {}
        for key, run in self.runs.items():
            if run.record and run.status == "finished":
                finished[key] = run.record.seconds
            elif run.record and run.status == "running" and (line := describe(run))["seconds_left"] is not None:
                left.append(line["seconds_left"])
                running[key] = run.record.tokens / line["tokens_per_s"]
        if not left:
            return ""
        lengths = finished or running
        pace = sum(lengths.values()) / sum(self.work[key] for key in lengths)
        queued = pace * sum(self.work[key] for key, run in self.runs.items() if run.status == "queued")
        return f"; about {duration(max(*left, (sum(left) + queued) / self.at_a_time))} left"
