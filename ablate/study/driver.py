"""What every sweep does with its jobs: record them, hand them to an executor, and report."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from ablate.analysis.findings import Findings
from ablate.analysis.fits import Setting
from ablate.errors import RunFailed, UsageError
from ablate.execute.executors import Executor
from ablate.execute.standing import Standing, look_up
from ablate.execute.trunks import run_sharing_trunks
from ablate.jobs.job import Job
from ablate.jobs.run_spec import RunSpec
from ablate.measures.leaks import leak_in
from ablate.model.cost import cost
from ablate.records.listing import list_entries
from ablate.records.run import RunRecord
from ablate.records.store import Store
from ablate.records.sweep_folder import Arm, Entry, Stage, SweepFolder, SweepRecord
from ablate.report.run_table import summary
from ablate.report.terminal import terminal_report
from ablate.study.home import IsSameQuestion, claimed_home, earlier_seed_counts
from ablate.terminal import console, counted, warn_once

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wanted:
    """A job, and its place in a sweep."""

    job: Job
    label: str
    arm: Arm
    stage: Stage
    setting: Setting = ()

    def entry(self, standing: Standing) -> Entry:
        job, found = self.job, standing.found
        return Entry(
            hash=job.hash,
            code=found[1].code if found else job.code,
            label=job.spec.label or self.label,
            overrides=list(job.overrides),
            seed=job.spec.seed,
            lr=job.spec.optimizer.lr,
            setting=dict(self.setting),
            arm=self.arm.name,
            rung=self.arm.rung,
            stage=self.stage,
            folder=found[0].path.name if found else None,
            stale=standing.stale if found else [],
        )

    def within(self, folder: SweepFolder, name: str) -> "Wanted":
        job = self.job.in_sweep(folder, label=self.label, group=name, arm=self.arm.label, stage=self.stage)
        return replace(self, job=job)


class Concluded(NamedTuple):
    folder: SweepFolder
    findings: Findings


class SomeRunsFailed(RunFailed):
    """The sweep has a report all the same."""

    def __init__(self, message: str, concluded: Concluded) -> None:
        super().__init__(message)
        self.concluded = concluded


class Driver:
    def __init__(self, executor: Executor, record: SweepRecord, folder: SweepFolder, base: RunSpec) -> None:
        """`base` gives the settings that all runs share: the output folder and wandb's."""
        self.executor, self.record, self.folder, self.base = executor, record, folder, base
        self.has_trained = False
        self._store = Store(base.root)

    def run(self, wanted: Sequence[Wanted]) -> list[RunRecord | None]:
        """Train those that have no result yet, and return the record of each that has one."""
        wanted = [run.within(self.folder, self.record.name) for run in wanted]
        self._store.refresh()
        self._keep_stored_precision([run.job for run in wanted])
        standings = [look_up(run.job, self._store) for run in wanted]
        warn_once(standing.notice for standing in standings)
        for run, standing in zip(wanted, standings, strict=True):
            if not standing.is_done:
                self._refuse_a_leak(run)

        earlier = self.record.runs
        self.record.runs = earlier + [run.entry(standing) for run, standing in zip(wanted, standings, strict=True)]
        if not all(standing.is_done for standing in standings):
            self.save()
        first_of_each = {run.job.hash: run.job for run in reversed(wanted)}  # arms may share a run
        jobs = [run.job for run in wanted if first_of_each[run.job.hash] is run.job]
        failures = run_sharing_trunks(self.executor, jobs, self._store)
        self.has_trained = True

        self._store.refresh()
        standings = [look_up(run.job, self._store) for run in wanted]
        entries = [run.entry(standing) for run, standing in zip(wanted, standings, strict=True)]
        self.record.runs = earlier + [entry.model_copy(update={"error": failures.get(entry.hash)}) for entry in entries]
        return [standing.found[1] if standing.found and standing.is_done else None for standing in standings]

    def time_steps(self, pairs: Sequence[tuple[Wanted, Wanted]]) -> None:
        """Time each finished run's step beside its baseline's, where the runs are trained."""
        named = [[run.within(self.folder, self.record.name).job for run in pair] for pair in pairs]
        self._store.refresh()
        jobs = {job.hash: replace(job, rival=rival) for job, rival in named}
        if untimed := [job for job in jobs.values() if not look_up(job, self._store).is_done]:
            log.info(f"Timing {counted(len(untimed), 'arm')} beside the baseline.")
            for run_hash, error in self.executor.run(untimed).items():
                log.warning(f"{jobs[run_hash].label} could not be timed: {error}")

    def has_runs_like(self, jobs: Sequence[Job]) -> bool:
        """Whether a run has begun at the size and the budget of one of these jobs, and on its data."""
        self._store.refresh()
        marks = {(cost(job.architecture).params, job.spec.train.tokens, job.corpus.hash) for job in jobs}
        return any(
            (record.params, record.tokens, record.data_hash) in marks for record in self._store.readable_records()
        )

    def untrained(self, wanted: Sequence[Wanted]) -> list[Wanted]:
        """Those that have no result yet. A run that arms share is listed once."""
        self._store.refresh()
        runs = {run.job.hash: run.within(self.folder, self.record.name) for run in wanted}
        return [run for run in runs.values() if not look_up(run.job, self._store).is_done]

    def conclude(self) -> Concluded:
        from ablate.report.write import write_report
        from ablate.tracking.dashboard import publish

        self.save()
        runs = list_entries(self.folder.store, self.record.runs)
        console.print(summary(runs), end="\n\n")
        report = write_report(self.folder, self.record)
        console.print(terminal_report(report.findings, self.folder))
        if not report.kept:
            publish(self.folder, report.findings, self.base.wandb)
        failed = {entry.hash for entry in self.record.runs if entry.error}
        concluded = Concluded(self.folder, report.findings)
        if missing := sum(not (run.record and run.record.done) or run.record.hash in failed for run in runs):
            raise SomeRunsFailed(f"{missing} of {len(runs)} runs failed. The same command tries them again.", concluded)
        return concluded

    def save(self) -> None:
        looks = {*self.record.earlier_seed_counts, *earlier_seed_counts(self.base.root, self.record)}
        self.record.earlier_seed_counts = sorted(looks)
        with self.folder.writing():
            self.folder.write_record(self.record)

    def _keep_stored_precision(self, jobs: Sequence[Job]) -> None:
        """A sweep that can reuse runs takes their precision. Otherwise its first run chooses, where it is trained."""
        if self.folder.precision():
            return
        stored = [look_up(job, self._store).found for job in jobs if job.spec.train.precision == "auto"]
        if precisions := Counter(found[1].precision for found in stored if found and found[1].step):
            self.folder.agree_on_precision(precisions.most_common(1)[0][0])

    def _refuse_a_leak(self, run: Wanted) -> None:
        architecture = run.job.architecture
        if self.record.design == "multirun" and architecture.is_static() and not run.job.plugins:
            return  # it may have thousands of architectures, all of parts that ablate's own tests cover
        if leak := leak_in(architecture):
            raise UsageError(f"{run.arm.name} fails the leak check, so its loss would mean nothing: {leak}")


@contextmanager
def driving(
    executor: Executor, record: SweepRecord, base: RunSpec, first: Sequence[Wanted], is_same_question: IsSameQuestion
) -> Iterator[Driver]:
    """A driver in the sweep's folder. `first` are its first runs. A sweep that is refused leaves all as it was."""
    record.runs = [run.entry(Standing()) for run in first]
    with claimed_home(base.root, record, is_same_question) as folder:
        before = folder.record()
        is_new = before == record and not folder.precision() and not folder.report.exists()
        record.runs, record.seconds, record.trained_runs = [], before.seconds, before.trained_runs
        record.earlier_seed_counts = [count for count in before.earlier_seed_counts if count < record.seed_count]
        driver = Driver(executor, record, folder, base)
        try:
            yield driver
        except UsageError:
            if not driver.has_trained:
                folder.discard() if is_new else folder.write_record(before)
            raise
