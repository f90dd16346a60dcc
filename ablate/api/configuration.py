"""Which config a command or a call asks for. Importing this needs neither Hydra nor torch."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ablate.errors import UsageError

if TYPE_CHECKING:
    from ablate.config.application import Application
    from ablate.config.planner import Planner

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Configuration:
    """Overrides as they were typed, with `--config-dir` and `--config-name`."""

    overrides: Sequence[str] = ()
    config_dir: Folder | None = None
    config_name: str | None = None

    def planner(self) -> tuple["Planner", list[str]]:
        """A planner and the overrides for it, for work on one config that launches nothing."""
        from ablate.config.planner import open_planner

        return open_planner(self.overrides, self.config_dir, self.config_name)

    def application(self, *, multirun: bool) -> AbstractContextManager["Application"]:
        """Hydra, with its launcher and its callbacks. In a multirun, commas separate the values to try."""
        from ablate.config.application import open_application
        from ablate.config.overrides import quote_text

        lines = [quote_text(override, multirun=multirun) for override in self.overrides]
        config_dir = None if self.config_dir is None else os.fspath(self.config_dir)
        return open_application(config_dir, self.config_name, lines)


def check_overrides(function: str, overrides: Sequence[str]) -> None:
    """A string and a dict can be iterated too, and would give baffling errors later."""
    if isinstance(overrides, str):
        raise UsageError(f"{function} takes a list of overrides, such as {overrides.split()!r}.")
    if isinstance(overrides, Mapping) or not all(isinstance(line, str) for line in overrides):
        raise UsageError(f'{function} takes a list of overrides as text, such as ["size=micro", "seed=1"].')
