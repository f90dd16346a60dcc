"""One command's use of Hydra: its settings, its callbacks, and the launcher or sweeper that they name."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from ablate.config.composer import Composer, hydra_errors
from ablate.config.loader import Loader
from ablate.config.resolvers import own_globals
from ablate.errors import UsageError
from ablate.spec import flatten, key_of, within
from ablate.terminal import warn_once

Task = Callable[[DictConfig], float]

_IN_OUTPUT_DIR = "Runs and reports go to output_dir, so set that."
_ONLY_IN_A_MULTIRUN = ("hydra/launcher", "hydra.launcher", "hydra/sweeper", "hydra.sweeper", "hydra.sweep")
# The pool trains each run in its own folder, and calls no Hydra job.
_NOT_IN_THE_POOL = ("hydra.sweep.subdir", "hydra.output_subdir", "hydra.job.chdir")


def argument_parser() -> argparse.ArgumentParser:
    """Hydra's own flags."""
    if sys.version_info >= (3, 14):
        # argparse now checks help texts as they are added, and one of Hydra's is not yet a string then.
        argparse.ArgumentParser._check_help = lambda self, action: None
    parser = get_args_parser()
    parser.prog, parser.usage = "ablate", "ablate [-m] [OVERRIDES]; see ablate --help"
    return parser


class Application:
    """Hydra, set up for one command. These methods are called within `open_application`."""

    def __init__(self, composer: Composer, lines: Sequence[str]) -> None:
        self.composer, self.lines = composer, list(lines)
        self.loader = Loader(composer)
        self.config_name = composer.library.config_name
        self.hydra = Hydra("ablate", self.loader)
        self._config: DictConfig | None = None

    @property
    def config(self) -> DictConfig:
        """A multirun's own config: Hydra's settings, and the values that all its runs share."""
        if self._config is None:
            self._config = self.loader.load_configuration(self.config_name, self.lines, RunMode.MULTIRUN)
        return self._config

    @property
    def run_overrides(self) -> list[str]:
        return [str(line.input_line) for line in self.composer.parse(self.lines) if not line.is_hydra_override()]

    @property
    def asks_for_multirun(self) -> bool:
        return "hydra.mode" in self._asked() and self.config.hydra.mode == RunMode.MULTIRUN

    @property
    def sweeper(self) -> dict[str, Any] | None:
        """The settings of ablate's own sweeper, or None where one of Hydra's plug-ins sweeps."""
        sweeper = self.config.hydra.sweeper
        return None if "_target_" in sweeper else _plain(sweeper)

    @property
    def swept_by_files(self) -> list[str]:
        """`hydra.sweeper.params`, as overrides."""
        params = self.config.hydra.sweeper.get("params")
        written = cast(dict[str, Any], OmegaConf.to_container(params)) if params else {}
        return [f"{key}={values}" for key, values in written.items()]

    @property
    def pool_settings(self) -> dict[str, Any] | None:
        """The `hydra.launcher.*` keys, or None where another launcher than ablate's pool is chosen."""
        settings = self.config.hydra.launcher
        if not settings._target_.endswith(".PoolLauncher"):
            return None
        return {key: value for key, value in _plain(settings).items() if key != "_target_"}

    @property
    def job_environment(self) -> dict[str, str]:
        return _plain(self.config.hydra.job.env_set)

    @property
    def sweep_dir(self) -> Path:
        """Where a launcher or a sweeper of Hydra's keeps its own files."""
        return Path(self.config.hydra.sweep.dir).absolute()

    def launcher(self, task: Task) -> Launcher:
        context = HydraContext(self.loader, Callbacks(self.config))
        return Plugins.instance().instantiate_launcher(context, task, self.config)

    def run_once(self, task: Task) -> None:
        for line in self.lines:
            if within(key_of(line), _ONLY_IN_A_MULTIRUN):
                raise UsageError(f"{line} applies only to a multirun: add -m.")
        asked = self._asked()
        if "hydra.run.dir" in asked and not {"hydra.job.chdir", "hydra.output_subdir"} & asked:
            self._refuse("hydra.run.dir", _IN_OUTPUT_DIR, unless=".")
        if any(within(key, ["hydra.sweeper.params"]) for key in asked) and "hydra.mode" not in asked:
            warn_once(["hydra.sweeper.params has no effect on one run. Add -m to sweep it."])
        self.hydra.run(self.config_name, task, self.lines)

    @contextmanager
    def multirun(self) -> Iterator[None]:
        """The span of a multirun or a sweep that ablate itself drives."""
        self._refuse_idle_settings()
        if self.pool_settings is not None and "hydra.sweep.dir" in self._asked():
            self._refuse("hydra.sweep.dir", _IN_OUTPUT_DIR)
        callbacks = Callbacks(self.config)
        callbacks.on_multirun_start(config=self.config, config_name=self.config_name)
        yield
        callbacks.on_multirun_end(config=self.config, config_name=self.config_name)

    def hand_to_sweeper(self, task: Task) -> None:
        self._refuse_idle_settings()
        # A sweeper writes its results there, and counts on the launcher to have made the folder.
        self.sweep_dir.mkdir(parents=True, exist_ok=True)
        context = HydraContext(self.loader, callbacks := Callbacks(self.config))
        callbacks.on_multirun_start(config=self.config, config_name=self.config_name)
        sweeper = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=task, config=self.config)
        sweeper.sweep(self.run_overrides)
        callbacks.on_multirun_end(config=self.config, config_name=self.config_name)

    def _refuse_idle_settings(self) -> None:
        asked = self._asked()
        if any(key_of(line) == "hydra.run.dir" for line in self.lines):
            self._refuse("hydra.run.dir", _IN_OUTPUT_DIR, unless=".")
        for key in _NOT_IN_THE_POOL if self.pool_settings is not None else ():
            if key in asked and OmegaConf.select(self.config, key, default=True, throw_on_resolution_failure=False):
                self._refuse(key, "ablate's launcher keeps each run in its own folder under output_dir.")
        if self.pool_settings is not None and self.config.hydra.callbacks:
            warn_once(["ablate's launcher calls Hydra's callbacks around the multirun, and not around each job."])

    def _refuse(self, key: str, advice: str, unless: str | None = None) -> None:
        if unless is None or OmegaConf.select(self.config, key, throw_on_resolution_failure=False) != unless:
            raise UsageError(f"{key} would have no effect. {advice}")

    def _asked(self) -> set[str]:
        return {key_of(line) for line in self.lines} | hydra_keys_in_files(self.composer, self.lines)


@contextmanager
def open_application(config_dir: str | None, config_name: str | None, lines: Sequence[str]) -> Iterator[Application]:
    with hydra_errors(), own_globals():
        yield Application(Composer(config_dir, config_name, lines), lines)


def hydra_keys_in_files(composer: Composer, lines: Sequence[str]) -> set[str]:
    """Hydra's settings that the user's own files set, under the overrides that all runs share."""
    fixed = [str(override.input_line) for override in composer.parse(lines) if not override.is_sweep_override()]
    keys: set[str] = set()
    for file in composer.layers(fixed).files:
        if file.path != "config":
            keys |= {key for key, _ in flatten(file.values.get("hydra") or {}, "hydra.")}
            keys |= {group for group in file.chooses if group.startswith("hydra/")}
    return keys


def _plain(node: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True))
