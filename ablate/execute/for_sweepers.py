"""The pool as a sweeper of Hydra's sees it: overrides in, and one result for each out."""

from collections.abc import Sequence

from hydra.core.utils import JobReturn, JobStatus

from ablate.config.planner import Planner
from ablate.errors import RunFailed
from ablate.execute.executors import Executor, distinct
from ablate.execute.standing import look_up
from ablate.records.store import Store
from ablate.terminal import warn_once


def launch(planner: Planner, executor: Executor, job_overrides: Sequence[Sequence[str]]) -> list[JobReturn]:
    jobs = [planner.job(overrides) for overrides in job_overrides]
    store = Store(jobs[0].spec.root)
    warn_once(look_up(job, store).notice for job in jobs)
    failures = executor.run(distinct(jobs))
    store.refresh()
    results = []
    for job, overrides in zip(jobs, job_overrides, strict=True):
        found = look_up(job, store).found
        result = JobReturn(overrides=list(overrides), working_dir=str(found[0].path) if found else None)
        if found and job.hash not in failures:
            result.status = JobStatus.COMPLETED
            result.return_value = found[1].objective
        else:
            result.status = JobStatus.FAILED
            result.return_value = RunFailed(failures.get(job.hash))
        results.append(result)
    return results
