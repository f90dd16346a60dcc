"""A run's progress: a live bar on a terminal, and plain lines in logs and pipes."""

import logging
import time
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from ablate.store.run import Row
from ablate.terminal import console, duration

log = logging.getLogger(__name__)

_LINES = 20
_LONGEST_SILENCE_S = 60


class ProgressView:
    def __init__(self, first: int, steps: int) -> None:
        self.steps = steps
        self._step_seconds = 0.0
        self._last_line = time.monotonic()
        self._first = first
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=steps, completed=first - 1)
        self._last_step = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, row: Row) -> None:
        step = row["step"]
        now = time.monotonic()
        # The first step includes compiling, so the second starts the average afresh.
        weight = max(0.02, 1 / max(1, step - self._first))
        self._step_seconds += weight * (now - self._last_step - self._step_seconds)
        self._last_step = now
        left = duration(self._step_seconds * (self.steps - step)) if step > self._first else "?"
        line = (
            f"step {step}/{self.steps}  loss {row['train/loss']:.4f}  grad norm {row['train/grad_norm']:.2f}  "
            f"{row['perf/tokens_per_s']:,.0f} tokens/s  {left} left"
        )
        self._bar.update(self._task, completed=step, description=line)
        if step % max(1, self.steps // _LINES) == 0 or now - self._last_line > _LONGEST_SILENCE_S:
            self._last_line = now
            log.log(logging.INFO if self._bar.disable else logging.DEBUG, line)
        if "val/loss" in row:
            bits = "" if row["val/bits_per_byte"] is None else f"  {row['val/bits_per_byte']:.4f} bits/byte"
            log.info(f"step {step}  val loss {row['val/loss']:.4f}{bits}")
