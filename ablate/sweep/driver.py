"""What every sweep does with its jobs: record them, hand them to any Hydra launcher, and report."""

import logging
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.utils import JobStatus
from hydra.plugins.launcher import Launcher

from ablate.config.overrides import quoted
from ablate.config.planner import Planner
from ablate.errors import RunFailed, UsageError
from ablate.records.listing import list_entries
from ablate.records.sweep import Arm, Entry, Stage, SweepFolder, SweepRecord
from ablate.report.runs import summary
from ablate.spec import key_of
from ablate.terminal import console, warn_once
from ablate.testing import leak_in
from ablate.train.job import Job, RunSpec, code_hash

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wanted:
    job: Job
    overrides: list[str]  # as the launcher gets them
    entry: Entry


class Driver:
    def __init__(self, planner: Planner, launcher: Launcher, record: SweepRecord, base: RunSpec) -> None:
        """`base` gives the settings that all runs share: the output folder and wandb's."""
        self.planner, self.launcher, self.record, self.base = planner, launcher, record, base
        self.folder = SweepFolder.named(base.root, record.name)
        self._store, self._launched = self.folder.store, 0
        self._before = self.folder.record() if self.folder.exists() else None
        record.command = shlex.join(["ablate", *sys.argv[1:]])
        if self._before and record.arms and (self.folder.path / "report.json").exists():
            seen = {*self._before.earlier_seed_counts, len(self._before.arms[0].seeds)}
            record.earlier_seed_counts = sorted(n for n in seen if 1 < n < len(record.arms[0].seeds))

    def plan(self, overrides: Sequence[str], label: str, arm: Arm, stage: Stage) -> Wanted:
        """Names travel as overrides, which is the one thing that every launcher hands to a job."""
        names = {"label": label, "wandb.group": self.record.name[:120], "wandb.arm": arm.label, "wandb.job_type": stage}
        given = set(map(key_of, overrides)) - {"wandb.group"}
        complete = [*overrides, *(f"{key}={quoted(value)}" for key, value in names.items() if key not in given)]
        try:
            job = self.planner.job(complete)
        except UsageError as error:
            raise UsageError(f"{error}\n(in the run {label})") from None
        found = job.find(self._store)
        entry = Entry(
            hash=job.hash,
            code=found[1].code if found else code_hash(),
            label=job.label,
            overrides=list(job.overrides),
            seed=job.spec.seed,
            lr=job.spec.optimizer.lr,
            arm=arm.name,
            rung=arm.rung,
            stage=stage,
        )
        return Wanted(job, complete, entry)

    def run(self, wanted: list[Wanted]) -> None:
        """Train those that have no result yet."""
        self._store.refresh()
        for it in wanted:
            if self.record.design == "multirun" and it.job.architecture.built_in:
                continue  # it may have thousands of architectures, all of parts that ablate's own tests cover
            if not it.job.is_done(self._store) and (leak := leak_in(it.job.architecture)):
                raise UsageError(f"{it.entry.arm} fails the leak check, so its loss would mean nothing: {leak}")
        self.record.runs += [it.entry for it in wanted]
        self.folder.write_record(self.record)
        distinct = list({it.job.hash: it for it in reversed(wanted)}.values())[::-1]
        warn_once(it.job.stale_notice(self._store) for it in distinct)
        # The pool skips finished runs itself. On a cluster each would wait in the queue to do so.
        if not getattr(self.launcher, "skips_finished_runs", False):
            distinct = [it for it in distinct if not it.job.is_done(self._store)]
        try:
            self._launch(distinct)
        except UsageError:
            if not self._launched:  # nothing was trained, so nothing should have changed
                self.folder.write_record(self._before) if self._before else self.folder.discard()
            raise
        self.folder.write_record(self.record)

    def _launch(self, wanted: list[Wanted]) -> None:
        if not wanted:
            return
        try:
            results = self.launcher.launch([it.overrides for it in wanted], self._launched)
        except RuntimeError as error:  # how submitit says that there is no cluster, or that a job was lost
            raise RunFailed(f"The launcher stopped: {error}\nThe same command goes on from here.") from error
        self._launched += len(wanted)
        for it, result in zip(wanted, results, strict=True):
            if result.status == JobStatus.FAILED:
                it.entry.error = str(result._return_value)  # the public property raises it

    def conclude(self) -> None:
        from ablate.report.write import terminal_report, write_report
        from ablate.sweep.dashboard import publish

        runs = list_entries(self.folder.store, self.record.runs)
        console.print(summary(runs), end="\n\n")
        findings = write_report(self.folder)
        console.print(terminal_report(findings, self.folder))
        publish(self.folder, findings, self.base.wandb)
        if missing := sum(not (run.record and run.record.done) for run in runs):
            raise RunFailed(f"{missing} of {len(runs)} runs failed. The same command tries them again.")
