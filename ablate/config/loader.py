"""The config loader that Hydra's flags, launchers and sweepers call. Its values are the composer's."""

from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from ablate import plugins
from ablate.config.composer import Composer
from ablate.config.editing import as_config
from ablate.config.overrides import parse, quoted

JOB_FILE = "job_file"  # the key under which a launcher's config names a frozen job
_REQUEUES = 100  # at Slurm's time limit; submitit's own default is to give up


def naming_job_file(path: Path) -> list[str]:
    """The overrides by which any launcher hands a frozen job to the task."""
    return [f"+{JOB_FILE}={quoted(str(path))}"]


class Loader(ConfigLoaderImpl):
    def __init__(self, composer: Composer) -> None:
        super().__init__(composer.library.config_search_path)
        self.composer, self.repository = composer, composer.library.repository

    def __getstate__(self) -> dict[str, Any]:
        """A launcher may send the loader to another machine, and the plug-ins go with it."""
        return self.__dict__ | {"plugins": plugins.loaded()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for plugin in state.pop("plugins"):
            plugins.activate(plugin)
        self.__dict__ |= state

    def _process_config_searchpath(self, *arguments: object) -> None:
        """The search path is whole from the start."""

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        is_one_run = run_mode == RunMode.RUN
        values = self.composer.unresolved(overrides) if is_one_run else self.composer.shared_values(overrides)
        config = as_config(values)
        with open_dict(config):
            config.hydra = self.composer.hydra_settings(overrides).hydra
        hydra, style = config.hydra, config.hydra.job.config.override_dirname
        asked = [override for override in self.composer.parse(overrides) if not override.is_hydra_override()]
        hydra.job.override_dirname = get_overrides_dirname(asked, style.exclude_keys, style.item_sep, style.kv_sep)
        sets_requeues = any(parse(line).key_or_group == "hydra.launcher.max_num_timeout" for line in overrides)
        if hydra.runtime.choices["hydra/launcher"] == "submitit_slurm" and not sets_requeues:
            hydra.launcher.max_num_timeout = hydra.launcher.max_num_timeout or _REQUEUES
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """A frozen job is not composed again. Its config is the multirun's own, with the name of its file."""
        if not sweep_overrides or parse(sweep_overrides[0]).key_or_group != JOB_FILE:
            return super().load_sweep_config(master_config, sweep_overrides)
        config = master_config.copy()
        with open_dict(config):
            config[JOB_FILE] = parse(sweep_overrides[0]).value()
        return config
