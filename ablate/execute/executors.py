"""An executor trains jobs: on this machine's pool of devices, or through any launcher of Hydra's."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from hydra.core.utils import JobStatus
from hydra.plugins.launcher import Launcher

from ablate.config.application import Application
from ablate.config.loader import naming_job_file
from ablate.errors import RunFailed, UsageError
from ablate.execute.announcing import epochs_notice
from ablate.execute.devices import PoolSettings, Seats, usable_cores, visible_gpus
from ablate.execute.hydra_task import HydraTask
from ablate.execute.pool import Pool
from ablate.execute.standing import look_up
from ablate.jobs.job import Job
from ablate.records.files import write_text
from ablate.records.store import Store
from ablate.terminal import warn_once
from ablate.tracking.connection import OFFLINE_HINT, choose_mode, needs_hint
from ablate.training.devices import choose_device
from ablate.training.ranks import Ranks
from ablate.training.runtime import choose_runtime

Failures = dict[str, str]  # what went wrong, by the job's hash


class Executor(Protocol):
    def run(self, jobs: Sequence[Job]) -> Failures:
        """Train those that have no result yet. The jobs are distinct, and share an output folder."""


def executor_for(application: Application) -> Executor:
    if (settings := application.pool_settings) is not None:
        return PoolExecutor(settings, application.job_environment)
    return LauncherExecutor(application.launcher(HydraTask(application.loader)), application.sweep_dir)


def distinct(jobs: Sequence[Job]) -> list[Job]:
    """The first of the jobs that are one run."""
    if len({job.spec.root for job in jobs}) > 1:
        raise UsageError("output_dir cannot vary within a sweep.")
    first: dict[str, Job] = {}
    for job in jobs:
        if first.setdefault(job.hash, job) is not job:
            warn_once([f"[{job.label}] is the same run as [{first[job.hash].label}], and is dropped."])
    return list(first.values())


class PoolExecutor:
    def __init__(self, settings: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        """`settings` are the `hydra.launcher.*` keys, and `environment` is set in each job's process."""
        try:
            self.settings = PoolSettings.parse(settings)
        except UsageError as error:
            raise UsageError(f"hydra.launcher.{error}") from None
        if "CUDA_VISIBLE_DEVICES" in environment:
            raise UsageError("The launcher sets CUDA_VISIBLE_DEVICES for each job. Use hydra.launcher.devices=[0,1].")
        self.environment = environment

    def run(self, jobs: Sequence[Job]) -> Failures:
        seats = self._seats(jobs)
        warn_once([epochs_notice(max(jobs, key=lambda job: job.epochs))])
        if needs_hint(jobs[0].spec.wandb):
            warn_once([OFFLINE_HINT], logging.INFO)
        runs = Pool(jobs, seats, self.settings.retries, self.environment).drain()
        return {run_hash: run.error or "It failed." for run_hash, run in runs.items() if run.status == "failed"}

    def _seats(self, jobs: Sequence[Job]) -> Seats:
        """Also refuses, before the first job starts, what a job would refuse on this machine."""
        if Ranks.from_environment().size > 1:
            raise UsageError("torchrun trains one run. For a sweep, leave it out and set hydra.launcher.gpus_per_job.")
        wanted = {job.spec.train.device for job in jobs}
        if named := [device for device in wanted if ":" in device]:
            raise UsageError(f"train.device={named[0]}: a sweep takes its GPUs from hydra.launcher.devices=[0,1].")
        seats = Seats(self.settings, [] if wanted == {"cpu"} else visible_gpus(), usable_cores(), len(jobs))
        for wandb in {job.spec.wandb.mode: job.spec.wandb for job in jobs}.values():
            choose_mode(wandb)
        for job in jobs:
            job.spec.train.check_ranks(seats.ranks)
            if not seats.gpus:  # asking a GPU anything would initialise CUDA, which a fork does not survive
                choose_runtime(job, choose_device(job.spec.train.device, Ranks()), Ranks())
        return seats


class LauncherExecutor:
    """A launcher takes only overrides, so each job is written to a file and its one override names that file."""

    def __init__(self, launcher: Launcher, folder: Path) -> None:
        self.launcher, self.folder, self._launched = launcher, folder, 0

    def run(self, jobs: Sequence[Job]) -> Failures:
        store = Store(jobs[0].spec.root)
        jobs = [job for job in jobs if not look_up(job, store).is_done]  # or each would wait in a queue to skip itself
        if not jobs:
            return {}
        files = [self.folder / "jobs" / f"{job.hash}.json" for job in jobs]
        for job, file in zip(jobs, files, strict=True):
            write_text(file, job.to_json())
        try:
            results = self.launcher.launch([naming_job_file(file) for file in files], self._launched)
        except RuntimeError as error:  # how submitit says that there is no cluster, or that a job was lost
            raise RunFailed(f"The launcher stopped: {error}\nThe same command goes on from here.") from error
        self._launched += len(jobs)
        return {
            job.hash: str(result._return_value)  # the public property raises it
            for job, result in zip(jobs, results, strict=True)
            if result.status == JobStatus.FAILED
        }
