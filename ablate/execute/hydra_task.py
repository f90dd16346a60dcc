"""The task that Hydra calls for one run: in this process, or wherever a launcher sends it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ablate.config.loader import JOB_FILE, Loader
from ablate.records.store import Found
from ablate.terminal import log_to_terminal


@dataclass(frozen=True)
class HydraTask:
    loader: Loader

    def __call__(self, config: DictConfig) -> float:
        """Returns the validation loss, or infinity after a divergence, for Hydra's sweepers to minimise."""
        return self.train(config)[1].objective

    def train(self, config: DictConfig) -> Found:
        from ablate.config.planner import Planner
        from ablate.execute.run import run
        from ablate.jobs.job import Job

        _join_slurm_tasks()
        log_to_terminal()
        if JOB_FILE in config:
            job = Job.from_json(Path(config[JOB_FILE]).read_text(encoding="utf-8"))
        else:
            overrides = cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))
            settings = cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.hydra))
            job = Planner(self.loader.composer).job([*overrides, *settings])
        return run(job)


def _join_slurm_tasks() -> None:
    """Under submitit, the tasks of one Slurm job become the ranks of one run."""
    if os.environ.get("SUBMITIT_EXECUTOR") == "slurm" and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        from submitit.helpers import TorchDistributedEnvironment

        TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
