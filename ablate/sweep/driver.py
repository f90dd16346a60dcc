"""What every sweep does with its jobs: record them, hand them to any Hydra launcher, and show the outcome."""

import logging
import shlex
import sys
from collections.abc import Sequence
from typing import Literal

from hydra.core.utils import JobStatus
from hydra.plugins.launcher import Launcher

from ablate.config.overrides import quoted
from ablate.config.planner import Planner
from ablate.errors import RunFailed, UsageError
from ablate.records.listing import Listed, list_entries
from ablate.records.store import Store
from ablate.records.sweep import Entry, SweepFolder, SweepRecord
from ablate.report.runs import summary
from ablate.spec import key_of
from ablate.sweep.launch import distinct
from ablate.terminal import console
from ablate.train.job import Job, code_hash

log = logging.getLogger(__name__)

Stage = Literal["tune", "confirm"]


class Driver:
    def __init__(self, planner: Planner, launcher: Launcher, name: str) -> None:
        self.planner, self.launcher = planner, launcher
        self.record = SweepRecord(name=name, command=shlex.join(["ablate", *sys.argv[1:]]), runs=[])
        self._planned: dict[int, tuple[list[str], str, Stage]] = {}
        self._launched = 0

    def plan(self, overrides: Sequence[str], label: str, arm: str, stage: Stage = "confirm") -> Job:
        """Names travel as overrides, which is the one thing that every launcher hands to a job."""
        names = {
            "label": label,
            "wandb.group": self.record.name[:128],
            "wandb.arm": arm,
            "wandb.job_type": stage,
        }
        given = set(map(key_of, overrides))
        complete = [
            *overrides,
            *(f"{key}={quoted(value)}" for key, value in names.items() if key not in given),
        ]
        try:
            job = self.planner.job(complete)
        except UsageError as error:
            raise UsageError(f"{error}\n(in the run {label})") from None
        self._planned[id(job)] = complete, arm, stage
        self.folder = SweepFolder.named(job.spec.root, self.record.name)
        return job

    def run(self, jobs: Sequence[Job]) -> list[Listed]:
        """Train those of the jobs that have no result yet."""
        jobs, store = distinct(jobs), self.folder.store
        entries = [self._entry(job, store) for job in jobs]
        self.record.runs += entries
        new = not self.folder.exists()
        self.folder.write_record(self.record)
        # The pool skips finished runs itself. On a cluster each would wait in the queue to do so.
        skips_itself = getattr(self.launcher, "skips_finished_runs", False)
        listed = list_entries(store, entries)
        todo = [i for i, run in enumerate(listed) if skips_itself or not (run.record and run.record.done)]
        try:
            self._launch([jobs[i] for i in todo], [entries[i] for i in todo])
        except UsageError:
            if new:
                self.folder.discard()
            raise
        self.folder.write_record(self.record)
        return list_entries(self.folder.store, entries)

    def _launch(self, jobs: list[Job], entries: list[Entry]) -> None:
        if not jobs:
            return
        results = self.launcher.launch([self._planned[id(job)][0] for job in jobs], self._launched)
        self._launched += len(jobs)
        for entry, result in zip(entries, results, strict=True):
            if result.status == JobStatus.FAILED:
                entry.error = str(result._return_value)  # the public property raises it

    def _entry(self, job: Job, store: Store) -> Entry:
        found, (_, arm, stage) = job.find(store), self._planned[id(job)]
        return Entry(
            hash=job.hash,
            code=found[1].code if found else code_hash(),
            label=job.label,
            overrides=list(job.overrides),
            seed=job.spec.seed,
            lr=job.spec.optimizer.lr,
            arm=arm,
            stage=stage,
        )

    def conclude(self) -> None:
        runs = list_entries(self.folder.store, self.record.runs)
        console.print(summary(runs))
        if missing := sum(not (run.record and run.record.done) for run in runs):
            raise RunFailed(f"{missing} of {len(runs)} runs failed. The same command tries them again.")
