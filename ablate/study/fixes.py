"""`ablate fork -m`: several forks of one run, trained together and drawn over it."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.config.application import Application
from ablate.config.forking import NeedsStepZero, forked
from ablate.config.overrides import axes
from ablate.config.planner import Planner
from ablate.diagnose.diagnosis import Diagnosis, ExaminedRun, fixes, line
from ablate.errors import UsageError
from ablate.execute.executors import distinct, executor_for
from ablate.execute.stored_match import look_up
from ablate.jobs.job import Job
from ablate.jobs.run_spec import label_of
from ablate.report.plots.runs import forks_plot
from ablate.store.files import staged
from ablate.store.inventory import Listed
from ablate.store.outputs import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TriedFix:
    run: Listed
    diagnosis: Diagnosis | None  # None: it has no result

    @property
    def health(self) -> str:
        if self.diagnosis is None:
            return "no result"
        return line(self.diagnosis.first) if self.diagnosis.first else "nothing unusual"

    def as_json(self) -> dict[str, Any]:
        record = self.run.record.model_dump() if self.run.record else {"status": self.run.status}
        return record | {
            "fix": self.run.label,
            "path": str(self.run.folder.path) if self.run.folder else None,
            "finding": self.diagnosis.finding if self.diagnosis else None,
            "error": self.run.error,
        }


def try_fixes(application: Application, parent: ExaminedRun, step: int | None) -> list[TriedFix]:
    """With no `step`, each fork starts as late as it can while its parent was healthy."""
    if application.sweeper is None:
        raise UsageError("hydra/sweeper has no effect on `ablate fork -m`, which tries every combination.")
    with application.multirun():
        named = _planned(application, parent, step)
        jobs = distinct([job for _, job in named])
        failures = executor_for(application).run(jobs)
    store = Store(jobs[0].spec.root)
    tried = []
    for name, job in named:
        if not any(job is kept for kept in jobs):
            continue
        found = look_up(job, store).found
        error = failures.get(job.hash)
        if found is None:
            tried.append(TriedFix(Listed(name, "failed", error=error), None))
            continue
        folder, record = found
        diagnosis = ExaminedRun(folder).diagnosis() if record.done else None
        tried.append(TriedFix(Listed(name, record.status, folder, record, record.error or error), diagnosis))
    return tried


def _planned(application: Application, parent: ExaminedRun, step: int | None) -> list[tuple[str, Job]]:
    planner = Planner(application.composer)
    grid = axes(application.composer.parse([*application.swept_by_files, *application.run_overrides]))
    wanted: list[tuple[int, Sequence[str]]]
    if grid:
        healthy = parent.healthy_step()
        wanted = [(healthy, overrides) for overrides in itertools.product(*grid)]
    else:
        wanted = [(at, [override]) for at, override in fixes(parent.diagnosis(), parent.folder)] if parent.rows else []
        if not wanted:
            raise UsageError(
                "diagnose finds nothing to fix in this run. Give values to try, as optimizer.lr=1e-3,3e-3."
            )
    named = []
    for at, overrides in wanted:
        start = at if step is None else step
        try:
            job = forked(planner, parent.folder, start, overrides)
        except NeedsStepZero:
            if step is not None:
                raise
            log.info(f"{label_of(overrides)} cannot go on from the checkpoint at step {start}, so it starts from 0.")
            start, job = 0, forked(planner, parent.folder, 0, overrides)
        named.append((f"{label_of(overrides)} from step {start}", job))
    return named


def plot_forks(parent: ExaminedRun, forks: Sequence[TriedFix]) -> Path:
    curves = {}
    for fork in forks:
        if fork.run.folder and fork.run.record and fork.run.record.parent:
            shared_steps = fork.run.record.parent.step
            curves[fork.run.label] = fork.run.folder.metrics()[max(0, shared_steps - 1) :]
    with staged(plot := parent.folder.path / "forks.png") as draft:
        draft.write_bytes(forks_plot(parent.rows, curves))
    return plot
