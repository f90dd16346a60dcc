"""Training jobs side by side, each in its own process, until every one has a result or a cause of failure."""

import importlib
import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from ablate.errors import Interrupted
from ablate.execute.board import Board
from ablate.execute.interrupts import HeldInterrupts
from ablate.execute.run import retrying_with, with_half_the_micro_batch
from ablate.execute.seats import Seat, Seats
from ablate.execute.stored_match import look_up
from ablate.execute.worker import GRACE_S, failure_in, work
from ablate.jobs.job import Job
from ablate.store.files import in_use, is_in_use, locked, remove
from ablate.store.inventory import Listed
from ablate.store.outputs import Store
from ablate.store.ownership import is_scratch
from ablate.store.run import Cause
from ablate.terminal import counted, warn_once

log = logging.getLogger(__name__)

_TICK_S = 0.25


@dataclass
class _Task:
    job: Job
    retries: int


@dataclass
class _Attempt:
    task: _Task
    seat: Seat
    process: BaseProcess
    scratch: Path


class Pool:
    def __init__(self, jobs: Sequence[Job], seats: Seats, retries: int, environment: Mapping[str, str]) -> None:
        """The jobs are distinct, and share an output folder."""
        self.seats = seats
        self.environment = environment
        self.store = Store(jobs[0].spec.root)
        self.runs: dict[str, Listed] = {}
        self._done_hashes: set[str] = set()
        for job in jobs:
            self.runs[job.hash] = self._look(job)
            self.store.tidy(job.hash)
        self._work = {job.hash: _rough_work(job) for job in jobs}
        self._queue = deque(_Task(job, retries) for job in jobs if not self._done(job))
        self._attempts: list[_Attempt] = []
        for task in self._queue:
            self.runs[task.job.hash] = replace(self.runs[task.job.hash], status="queued", error=None)

    def drain(self) -> dict[str, Listed]:
        """Each job's outcome, by its hash."""
        _clear_abandoned_scratch(self.store.root / ".scratch")
        if not self._queue:
            return self.runs
        _import_what_workers_need()
        done = len(self.runs) - len(self._queue)
        work = f"{self._what_is_queued()}, {self.seats}"
        log.info(f"{work}; {done} are done already" if done else work)
        with (
            _scratch_folder(self.store.root / ".scratch") as self._scratch,
            HeldInterrupts() as interrupts,
            Board(self.runs, self._work, self.seats.capacity) as board,
        ):
            try:
                while (self._queue or self._attempts) and not interrupts.pending:
                    self._start_what_fits(board)
                    wait([attempt.process.sentinel for attempt in self._attempts], _TICK_S)
                    self._collect(board)
                    board.refresh()
            finally:
                self._stop()
            if interrupts.pending:
                raise Interrupted(interrupts.pending)
        return self.runs

    def _what_is_queued(self) -> str:
        if all(task.job.timed_against for task in self._queue):
            return f"Timing {counted(len(self._queue), 'run')}"
        records = [self.runs[task.job.hash].record for task in self._queue]
        trained = sum(bool(record and record.done) for record in records)
        if trained == len(records):
            return f"Scoring {counted(trained, 'stored run')}"
        training = f"Training {counted(len(records) - trained, 'run')}"
        return f"{training} and scoring {counted(trained, 'stored run')}" if trained else training

    def _start_what_fits(self, board: Board) -> None:
        for _ in range(len(self._queue)):
            if (seat := self.seats.take()) is None:
                return
            task = self._queue.popleft()
            job = task.job
            is_elsewhere = self.store.is_claimed(job.hash)
            self.store.refresh()
            self.runs[job.hash] = self._look(job)
            if is_elsewhere or self._done(job):  # another command trains it, or has trained it
                self.seats.give_back(seat)
                if is_elsewhere:
                    self._queue.append(task)
                else:
                    board.ended(self.runs[job.hash])
                continue
            scratch = Path(tempfile.mkdtemp(dir=self._scratch))
            seated = replace(job, runs_on_device=self.seats.per_device)
            arguments = (seated, seat, scratch, os.getpid(), self.environment)
            process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
            process.start()
            self._attempts.append(_Attempt(task, seat, process, scratch))
            self.runs[job.hash] = Listed(job.label, "running")

    def _collect(self, board: Board) -> None:
        for attempt in list(self._attempts):
            job = attempt.task.job
            if attempt.process.is_alive():
                if self.runs[job.hash].record is None:
                    self.store.refresh()
                    self.runs[job.hash] = replace(self._look(job), status="running", error=None)
                continue
            cause, message = self._release(attempt)
            if record := self.runs[job.hash].record:
                warn_once(record.notices)
            if self._done(job):
                board.ended(self.runs[job.hash])
                continue
            retry = self._retry(attempt.task, cause)
            self.runs[job.hash] = self._mark(job, cause, message)
            board.ended(self.runs[job.hash], retry)
            if retry:
                self.runs[job.hash] = replace(self.runs[job.hash], status="queued")
                self._queue.appendleft(attempt.task)

    def _retry(self, task: _Task, cause: Cause) -> str:
        """Ready the task for another attempt and say how, or return nothing if there is to be none."""
        record = self.runs[task.job.hash].record
        if cause == "memory" and record and (smaller := with_half_the_micro_batch(task.job, record)):
            task.job = smaller
            return retrying_with(smaller)
        if cause == "crash" and task.retries:
            task.retries -= 1
            return f"Retrying from its last checkpoint ({task.retries} more retries after this one)."
        return ""

    def _release(self, attempt: _Attempt) -> tuple[Cause, str]:
        """Clear up after a process that has ended, and say why it would have failed."""
        assert attempt.process.pid is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(attempt.process.pid, signal.SIGKILL)  # compilers that it left behind
        self._attempts.remove(attempt)
        self.seats.give_back(attempt.seat)
        self.store.refresh()
        self.runs[attempt.task.job.hash] = self._look(attempt.task.job)
        said = failure_in(attempt.scratch)
        remove(attempt.scratch)
        code = attempt.process.exitcode or 0
        attempt.process.close()
        if said:
            return said
        if code < 0 or 128 < code < 128 + signal.NSIG:
            name = signal.Signals(abs(code) % 128).name
            if name == "SIGKILL":
                return "crash", "Killed by SIGKILL, as when the machine runs out of memory."
            return "crash", f"Killed by {name}"
        return "crash", f"The process ended with exit code {code}."

    def _mark(self, job: Job, cause: Cause | None, message: str | None) -> Listed:
        """Record a failure, or with no cause an interruption, that the worker could not record itself."""
        run = self.runs[job.hash]
        if run.folder and run.record:
            self.store.mark_stopped(run.folder, cause, message)
        return replace(run, status="failed" if cause else "interrupted", error=message)

    def _stop(self) -> None:
        """Let the workers write a checkpoint. A second Ctrl-C ends them at once."""
        try:
            if self._attempts:
                log.info("Stopping: the running jobs are writing checkpoints.")
            for attempt in self._attempts:
                attempt.process.terminate()
            deadline = time.monotonic() + GRACE_S
            for attempt in self._attempts:
                attempt.process.join(max(0, deadline - time.monotonic()))
        finally:
            for attempt in list(self._attempts):
                attempt.process.kill()
                attempt.process.join()
                self._release(attempt)
                job = attempt.task.job
                if not self._done(job):
                    self.runs[job.hash] = self._mark(job, None, None)

    def _look(self, job: Job) -> Listed:
        stored = look_up(job, self.store)
        if stored.is_done:
            self._done_hashes.add(job.hash)
        if stored.found is None:
            return Listed(job.label, "queued")
        folder, record = stored.found
        return Listed(job.label, record.status, folder, record, record.error)

    def _done(self, job: Job) -> bool:
        return job.hash in self._done_hashes


@contextmanager
def _scratch_folder(home: Path) -> Iterator[Path]:
    """A folder for the workers' messages, marked as in use for as long as the launcher or a worker lives."""
    with ExitStack() as stack:
        with locked(home / ".lock"):
            folder = Path(tempfile.mkdtemp(dir=home))
            stack.enter_context(in_use(folder / "mark"))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _clear_abandoned_scratch(home: Path) -> None:
    if home.is_dir():
        with locked(home / ".lock"):
            for folder in home.iterdir():
                if is_scratch(folder) and not is_in_use(folder / "mark"):
                    shutil.rmtree(folder, ignore_errors=True)


def _rough_work(job: Job) -> int:
    """Counting FLOPs would build every architecture of the sweep before the first run."""
    return job.spec.train.tokens * job.spec.model.n_layers * job.spec.model.d_model**2


def _import_what_workers_need() -> None:
    """Import these once here, and not once in each worker. torch's optimizers import its compiler on first use."""
    for module in ("torch._dynamo", "torch._inductor.config", "wandb"):
        importlib.import_module(module)
