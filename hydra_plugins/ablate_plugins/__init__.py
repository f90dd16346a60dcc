"""ablate's launcher, where Hydra's sweepers insist on finding it.

Every Hydra program imports this module at its start, so the work is imported only when it begins.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, ListConfig


class PoolLauncher(Launcher):
    def __init__(self, **fields: Any) -> None:
        self.fields = {key: list(value) if isinstance(value, ListConfig) else value for key, value in fields.items()}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from ablate.config.application import Loader
        from ablate.config.planner import Planner
        from ablate.errors import UsageError
        from ablate.execute.executors import PoolExecutor

        loader = hydra_context.config_loader
        if not isinstance(loader, Loader):
            raise UsageError("ablate's launcher works only under the `ablate` command.")
        self.planner = Planner(loader.composer)
        self.executor = PoolExecutor(self.fields, dict(config.hydra.job.env_set))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from ablate.execute.executors import launch

        return launch(self.planner, self.executor, job_overrides)
