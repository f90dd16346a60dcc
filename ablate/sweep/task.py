"""The function that Hydra calls for one run: in this process, or wherever another launcher sends it."""

import os
from typing import cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ablate.config.loader import Loader, plain
from ablate.terminal import log_to_terminal


def task(config: DictConfig) -> float:
    """Returns the validation loss, or infinity after a divergence, for Hydra's sweepers to minimise."""
    from ablate.config.planner import Planner
    from ablate.train.run import run

    _join_slurm_tasks()
    log_to_terminal()
    overrides = OmegaConf.to_container(HydraConfig.get().overrides.task)
    return run(Planner(Loader.bundled()).job_from(plain(config), cast(list[str], overrides)))[1].objective


def _join_slurm_tasks() -> None:
    """Under submitit, the tasks of one Slurm job become the ranks of one run."""
    if os.environ.get("SUBMITIT_EXECUTOR") == "slurm" and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        from submitit.helpers import TorchDistributedEnvironment

        TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
