"""ablate's launcher and sweepers, where Hydra insists on finding them.

Every Hydra program imports this module at its start, so the work is imported only when it begins.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, ListConfig

if TYPE_CHECKING:
    from ablate.config.planner import Planner


def _planner(context: HydraContext) -> "Planner":
    from ablate.config.planner import Planner

    return Planner.of(context.config_loader)


class PoolLauncher(Launcher):
    skips_finished_runs = True

    def __init__(self, **fields: Any) -> None:
        self.fields = {key: list(value) if isinstance(value, ListConfig) else value for key, value in fields.items()}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.context = hydra_context

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from ablate.sweep.launch import launch

        return launch(_planner(self.context), self.fields, job_overrides)


class _Sweeper(Sweeper):
    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.context = hydra_context
        self.jobs_launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)


class GridSweeper(_Sweeper):
    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = [f"{key}={values}" for key, values in (params or {}).items()]

    def sweep(self, arguments: list[str]) -> None:
        from ablate.config.overrides import axes

        # A sweep that is too large is refused without waiting for torch.
        grid = axes(self.context.config_loader.parse([*self.params, *arguments]))  # type: ignore[attr-defined]

        from ablate.sweep.grid import run_grid

        run_grid(_planner(self.context), self.jobs_launcher, list(grid.values()))


class StudySweeper(_Sweeper):
    def __init__(self, file: str, settings: Sequence[str], dry_run: bool, json: bool) -> None:
        self.file, self.settings, self.dry_run, self.json = file, list(settings), dry_run, json

    def sweep(self, arguments: list[str]) -> None:
        from ablate.sweep.file import find, read

        path = find(self.file)
        file = read(path, self.settings)

        from ablate.sweep.preview import preview
        from ablate.sweep.protocol import run_study
        from ablate.sweep.study import Study

        study = Study(_planner(self.context), path, file, arguments)
        preview(study, self.jobs_launcher, with_estimate=self.dry_run, as_json=self.json)
        if not self.dry_run:
            run_study(study, self.jobs_launcher)
