"""What observes the loop while a process trains a run: evaluation, logging, checkpoints and signals."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ablate.jobs.job import Job
from ablate.records.files import locked
from ablate.records.measures import summarize
from ablate.records.run import Row, RunFolder, RunRecord, finite
from ablate.records.signs import Watch, has_diverged
from ablate.spec import digest, within
from ablate.training.checkpoints import Checkpoints
from ablate.training.health import first_sign_of, learned_nothing
from ablate.training.loop import Trainer
from ablate.training.progress import ProgressView
from ablate.training.ranks import Ranks
from ablate.training.runtime import Runtime
from ablate.training.signals import HeldSignals
from ablate.version import __version__


class _Pause(NamedTuple):
    """What needs the model as one step left it."""

    evaluates: bool
    saves: bool
    signum: int


@dataclass
class Session:
    job: Job
    runtime: Runtime
    ranks: Ranks
    folder: RunFolder
    record: RunRecord
    on_row: Callable[[Row], None]  # called on the leader

    def train(self, make_trainer: Callable[[Job, Runtime, Ranks], Trainer], history: list[Row]) -> None:
        """Go on after the steps in `history`, until the run is over or a signal stops it."""
        settings = self.job.spec.train
        checkpoints = Checkpoints(self.folder)
        watch = Watch(self.record.vocab_size)
        self._clock = time.monotonic()
        trainer = make_trainer(self.job, self.runtime, self.ranks)
        if history:
            checkpoints.load(trainer, len(history))
        for row in history:
            watch.see(row)
        with ExitStack() as stack:
            signals = stack.enter_context(HeldSignals())
            if self.ranks.leads:
                metrics = stack.enter_context(self.folder.metrics_after(history))
                progress = stack.enter_context(ProgressView(len(history) + 1, settings.steps))
            pauses: dict[int, _Pause] = {}

            def needs_model_at(step: int) -> bool:
                signum, saves = self.ranks.largest(signals.pending, self._wants_checkpoint(step))
                evaluates = settings.evaluates_at(step)
                pauses[step] = _Pause(evaluates, bool(saves or signum), signum)
                return any(pauses[step])

            for row in self._compiling_once(trainer.steps(len(history) + 1, needs_model_at)):
                step = row["step"]
                evaluates, saves, signum = pauses.pop(step)
                self.record.startup_seconds = self.record.startup_seconds or time.monotonic() - self._clock
                if evaluates and not has_diverged(row):
                    row |= trainer.evaluate()
                history.append(row)
                if "probe/log_z" in row and settings.grad_clip:
                    row["probe/clip_rate"] = _clip_rate(history, settings.grad_clip)
                watch.see(row)
                self.record.step = step
                if self.ranks.leads:
                    metrics.append(row)
                    self.on_row(row)
                    progress.show(row)
                if has_diverged(row):
                    break
                if saves:
                    if self.ranks.leads:
                        metrics.sync()
                    self.job.corpus.train.check_unchanged()
                    checkpoints.save(trainer, row)
                    self._write(checkpoints, watch.suspect_steps)
                if signum and step < settings.steps:
                    signals.deliver(signum)
            if self.ranks.leads:
                metrics.sync()
            unigram_loss = self.job.corpus.unigram_loss(settings.tokens)
            self.job.corpus.train.check_unchanged()
            divergence: Literal["non_finite", "unigram"] | None = "non_finite"
            if not has_diverged(history[-1]):
                divergence = "unigram" if learned_nothing(history, unigram_loss) else None
            if divergence is None:
                checkpoints.save_final(trainer)
            self.record.unigram_loss, self.record.divergence = unigram_loss, divergence
            self._conclude(history)
            sign = first_sign_of(self.job, self.record, history)
            self.record.first_sign_of_divergence = sign.step if sign else None
            self._write(checkpoints, [sign.began] if sign else [])
            if signals.pending:
                signals.deliver(signals.pending)

    def _wants_checkpoint(self, step: int) -> bool:
        settings = self.job.spec.train
        if step == settings.steps:
            return bool(settings.keep_checkpoints)
        minutes = settings.checkpoint_minutes
        overdue = minutes is not None and time.monotonic() - self._clock > 60 * minutes
        return overdue or _due(step, settings.checkpoint_every) or step in self.job.branch_points

    def _conclude(self, history: list[Row]) -> None:
        record, last = self.record, history[-1]
        record.status = "diverged" if record.divergence else "finished"
        record.step = len(history)
        if not record.divergence:
            record.val_loss = last["val/loss"]
            record.val_bits_per_byte = last["val/bits_per_byte"]
        record.measures = summarize(history, self.job.spec.train.grad_clip)
        record.initial_loss = finite(history[0]["train/loss"])
        record.tokens_per_s = statistics.median(row["perf/tokens_per_s"] for row in history)
        record.peak_memory_bytes = self.runtime.peak_memory()

    def _write(self, checkpoints: Checkpoints, signs: list[int]) -> None:
        """Bring the record up to date, and only then drop the checkpoints that it makes needless."""
        record, now = self.record, time.monotonic()
        record.seconds += now - self._clock
        self._clock = now
        if self.ranks.leads:
            self.folder.write_record(record)
            keep = self.job.spec.train.keep_checkpoints
            checkpoints.prune(keep, record.step, signs, self.job.branch_points, finished=record.status == "finished")

    def _compiling_once(self, steps: Iterator[Row]) -> Iterator[Row]:
        """Of runs that need the same graphs, one compiles them while the rest wait and then use its cache."""
        if self.runtime.compile and self.ranks.size == 1:
            from torch._inductor.runtime.cache_dir_utils import cache_dir

            outside_graphs = ("seed", "optimizer", "schedule", "init", "train.steps", "train.grad_clip")
            graphs = {key: value for key, value in self.job.spec.identity().items() if not within(key, outside_graphs)}
            graphs["plugins"] = [plugin.hash for plugin in self.job.plugins]
            key = digest(graphs, __version__, self.job.code, repr(self.runtime))[:16]
            marker, first = Path(cache_dir(), "ablate", key), None
            with locked(marker.with_suffix(".lock")):
                if not marker.exists():
                    first = next(steps, None)
                    marker.touch()
            if first:
                yield first
        yield from steps


def _clip_rate(history: list[Row], clip: float) -> float:
    """The share of steps that were clipped, since the probe before this one."""
    earlier = itertools.islice(reversed(history), 1, None)
    since = [history[-1], *itertools.takewhile(lambda row: "probe/log_z" not in row, earlier)]
    return sum(not (row.get("train/skipped") or row["train/grad_norm"] <= clip) for row in since) / len(since)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
