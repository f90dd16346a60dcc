"""The devices of one machine, and handing them to jobs so that none is oversubscribed."""

import math
import multiprocessing
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
from pydantic import Field

from ablate.errors import UsageError
from ablate.spec import Spec
from ablate.terminal import counted


class PoolSettings(Spec):
    """The `hydra.launcher.*` keys."""

    devices: tuple[int, ...] | None = Field(default=None, min_length=1)
    jobs_per_gpu: int = Field(default=1, ge=1)
    gpus_per_job: int = Field(default=1, ge=1)
    cpu_jobs: int | None = Field(default=None, ge=1)
    retries: int = Field(default=2, ge=0)


@dataclass(frozen=True)
class Seat:
    """What one job runs on. `gpus` are entries of CUDA_VISIBLE_DEVICES, and empty on a CPU."""

    gpus: tuple[str, ...]
    threads: int


class Seats:
    def __init__(self, settings: PoolSettings, gpus: Sequence[str], cores: int, jobs: int) -> None:
        self.gpus = _chosen(settings, gpus)
        self._per_gpu = settings.jobs_per_gpu
        self.ranks = settings.gpus_per_job
        fit = settings.cpu_jobs or cores
        if self.gpus:
            fit = len(self.gpus) * self._per_gpu // self.ranks
        self.capacity = max(1, min(fit, jobs))
        self.threads = max(1, cores // (self.capacity * self.ranks))
        self.per_device = math.ceil(self.capacity * self.ranks / len(self.gpus)) if self.gpus else self.capacity
        self._load = Counter[str]()
        self._taken = 0

    def take(self) -> Seat | None:
        """The least busy devices, or None while too few are free."""
        free = sorted((gpu for gpu in self.gpus if self._load[gpu] < self._per_gpu), key=self._load.__getitem__)
        if self._taken == self.capacity or (self.gpus and len(free) < self.ranks):
            return None
        seat = Seat(tuple(free[: self.ranks]), self.threads)
        self._load.update(seat.gpus)
        self._taken += 1
        return seat

    def give_back(self, seat: Seat) -> None:
        self._load.subtract(seat.gpus)
        self._taken -= 1

    def __str__(self) -> str:
        where = f"GPU {', '.join(self.gpus)}" if self.gpus else f"the CPU, {counted(self.threads, 'thread')} each"
        return f"{self.capacity} at a time on {where}"


def _chosen(settings: PoolSettings, gpus: Sequence[str]) -> list[str]:
    idle_fields = ("cpu_jobs",) if gpus else ("devices", "jobs_per_gpu", "gpus_per_job")
    for field in idle_fields:
        if getattr(settings, field) != PoolSettings.model_fields[field].default:
            other = "GPUs; see hydra.launcher.jobs_per_gpu" if gpus else "the CPU; see hydra.launcher.cpu_jobs"
            raise UsageError(f"hydra.launcher.{field} has no effect, since these runs are on {other}.")
    indices = range(len(gpus)) if settings.devices is None else settings.devices
    if len(set(indices)) < len(indices) or not set(indices) <= set(range(len(gpus))):
        raise UsageError(f"hydra.launcher.devices takes distinct numbers from 0 to {len(gpus) - 1}.")
    if gpus and settings.gpus_per_job > len(indices):
        raise UsageError(f"hydra.launcher.gpus_per_job={settings.gpus_per_job}, of only {len(indices)} GPUs.")
    return [gpus[index] for index in indices]


def visible_gpus() -> list[str]:
    count = _count_gpus()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [str(index) for index in range(count)] if listed is None else listed.replace(" ", "").split(",")[:count]


def _count_gpus() -> int:
    """Count them in another process.

    Under MIG, and wherever NVML fails, counting starts CUDA, which no later fork can use.
    """
    if not torch.backends.cuda.is_built():
        return 0
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as elsewhere:
        return elsewhere.submit(torch.cuda.device_count).result()


def usable_cores() -> int:
    """As many threads as one run alone would use, which honours OMP_NUM_THREADS and the affinity mask."""
    return torch.get_num_threads()
