"""The pool as Hydra sees it: overrides in, one result for each out."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from hydra.core.utils import JobReturn, JobStatus

from ablate.config.planner import Planner
from ablate.errors import RunFailed, UsageError
from ablate.records.listing import Listed
from ablate.records.store import Store
from ablate.report.runs import failure
from ablate.sweep.devices import PoolSettings, Seats, usable_cores, visible_gpus
from ablate.sweep.pool import Pool
from ablate.terminal import warn_once
from ablate.tracking import OFFLINE_HINT, choose_mode, needs_hint
from ablate.train.job import Job
from ablate.train.ranks import Ranks
from ablate.train.run import epochs_notice
from ablate.train.runtime import check_memory, choose_device, choose_runtime

log = logging.getLogger(__name__)


def launch(planner: Planner, fields: Mapping[str, Any], job_overrides: Sequence[Sequence[str]]) -> list[JobReturn]:
    try:
        settings = PoolSettings.parse(fields)
    except UsageError as error:
        raise UsageError(f"hydra.launcher.{error}") from None
    planned = [planner.job(overrides) for overrides in job_overrides]
    jobs = distinct(planned)
    seats = _seats(settings, jobs)
    warn_once(job.stale_notice(store) for store in [Store(jobs[0].spec.root)] for job in jobs)
    warn_once([epochs_notice(max(jobs, key=lambda job: job.epochs))])
    if needs_hint(jobs[0].spec.wandb):
        warn_once([OFFLINE_HINT], logging.INFO)
    runs = Pool(jobs, seats, settings.retries).drain()
    return [_result(runs[job.hash], overrides) for job, overrides in zip(planned, job_overrides, strict=True)]


def distinct(jobs: Sequence[Job]) -> list[Job]:
    if len({job.spec.root for job in jobs}) > 1:
        raise UsageError("output_dir cannot vary within a sweep.")
    first: dict[str, Job] = {}
    for job in jobs:
        if first.setdefault(job.hash, job) is not job:
            warn_once([f"[{job.label}] is the same run as [{first[job.hash].label}], and is dropped."])
    return list(first.values())


def _seats(settings: PoolSettings, jobs: Sequence[Job]) -> Seats:
    """Also refuses, before the first job starts, what a job would refuse on this machine."""
    if Ranks.from_environment().size > 1:
        raise UsageError("torchrun trains one run. For a sweep, leave it out and set hydra.launcher.gpus_per_job.")
    wanted = {job.spec.train.device for job in jobs}
    if named := [device for device in wanted if ":" in device]:
        raise UsageError(f"train.device={named[0]}: a sweep takes its GPUs from hydra.launcher.devices=[0,1].")
    seats = Seats(settings, [] if wanted == {"cpu"} else visible_gpus(), usable_cores(), len(jobs))
    for wandb in {job.spec.wandb.mode: job.spec.wandb for job in jobs}.values():
        choose_mode(wandb)
    for job in jobs:
        job.spec.train.check_ranks(seats.ranks)
        if not seats.gpus:  # asking a GPU anything would initialise CUDA, which a fork does not survive
            choose_runtime(job, choose_device(job.spec.train.device, Ranks()), Ranks())
            check_memory(job, torch.device("cpu"), Ranks())
    return seats


def _result(run: Listed, overrides: Sequence[str]) -> JobReturn:
    result = JobReturn(overrides=list(overrides), working_dir=str(run.folder.path) if run.folder else None)
    if run.record and run.record.done and run.status != "failed":
        result.status, result.return_value = JobStatus.COMPLETED, run.record.objective
    else:
        result.status, result.return_value = JobStatus.FAILED, RunFailed(run.error or failure(run))
    return result
