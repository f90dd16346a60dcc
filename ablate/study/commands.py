"""`ablate -m` and `ablate sweep`, from Hydra's settings to a report."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.config.application import Application, open_application
from ablate.config.overrides import axes, quote_text
from ablate.errors import UsageError
from ablate.execute.hydra_task import HydraTask
from ablate.spec import key_of
from ablate.study.file import SETTINGS, find, from_values, load_plugins, read

if TYPE_CHECKING:
    from ablate.study.driver import Concluded


@dataclass(frozen=True)
class SweepRequest:
    source: str | dict[str, Any]  # a sweep's name, its file's path, or the file's content
    arguments: list[str]  # overrides for every arm, and the file's own keys
    command: str  # what the report gives as the way to reproduce it
    final: bool = False
    config_dir: str | None = None
    config_name: str | None = None


@dataclass(frozen=True)
class DryRun:
    """Show the plan, and train nothing."""

    as_json: bool = False
    devices: int | None = None  # to give the time on; None: this machine's

    @classmethod
    def asked(cls, dry_run: bool, as_json: bool, devices: int | None) -> "DryRun | None":
        if devices is not None and not dry_run:
            raise UsageError("--devices goes with --dry-run. To choose GPUs: hydra.launcher.devices=[0,1]")
        if devices is not None and devices < 1:
            raise UsageError(f"--devices {devices} should be at least 1.")
        return cls(as_json, devices) if dry_run else None


def multirun(application: Application, command: str, dry_run: DryRun | None) -> "Concluded | None":
    """`command` is recorded in the report. A dry run gives none, and nor does one of Hydra's own sweepers."""
    sweeper = application.sweeper
    if sweeper and "file" in sweeper:
        if sweeper["json"] and not sweeper["dry_run"]:
            raise UsageError("hydra.sweeper.json goes with hydra.sweeper.dry_run. For the results, give --json.")
        dry_run = dry_run or DryRun.asked(sweeper["dry_run"], sweeper["json"], None)
        return sweep(application, sweeper["file"], sweeper["settings"], command, dry_run)
    overrides = application.composer.parse([*application.swept_by_files, *application.run_overrides])
    if sweeper is None:
        if dry_run:
            raise UsageError("--dry-run cannot tell what another hydra/sweeper would train.")
        if application.config.hydra.runtime.choices["hydra/sweeper"] == "basic":
            axes(overrides)  # it lists every run too
        application.hand_to_sweeper(HydraTask(application.loader))
        return None
    grid = axes(overrides)  # a sweep that is too large is refused without waiting for torch

    from ablate.config.planner import Planner
    from ablate.execute.executors import executor_for
    from ablate.study.multirun import Multirun
    from ablate.study.preview import preview_multirun

    with application.multirun():
        planned = Multirun(Planner(application.composer), grid, command)
        executor = executor_for(application)
        if dry_run:
            preview_multirun(planned, dry_run.devices, as_json=dry_run.as_json)
            return None
        return planned.run(executor)


def requested_sweep(request: SweepRequest, dry_run: DryRun | None) -> "Concluded | None":
    """`ablate sweep` and `ablate.sweep`."""
    for key in set(map(key_of, request.arguments)) - {*SETTINGS, "seed", "measure"}:
        if meant := difflib.get_close_matches(key, SETTINGS, 1, 0.75):
            raise UsageError(f"There is no key {key!r}. Did you mean {meant[0]}?")
    settings = [line for line in request.arguments if key_of(line) in SETTINGS]
    overrides = [quote_text(line) for line in request.arguments if key_of(line) not in SETTINGS]
    with open_application(request.config_dir, request.config_name, overrides) as application:
        return sweep(application, request.source, settings, request.command, dry_run, final=request.final)


def sweep(
    application: Application,
    source: str | dict[str, Any],
    settings: Sequence[str],
    command: str,
    dry_run: DryRun | None,
    *,
    final: bool = False,
) -> "Concluded | None":
    """`settings` replace the file's own keys."""
    path = find(source) if isinstance(source, str) else Path("sweep")
    file = read(path, settings) if isinstance(source, str) else from_values(source, settings)
    load_plugins(path, file)
    overrides = application.composer.parse([*application.swept_by_files, *application.run_overrides])
    if several := [override.input_line for override in overrides if override.is_sweep_override()]:
        raise UsageError(f"{several[0]} has several values. In a sweep they belong in the file, as arms or a ladder.")
    if application.sweeper is None:
        raise UsageError("hydra/sweeper has no effect on `ablate sweep`, whose file says what to train.")

    from ablate.config.planner import Planner
    from ablate.execute.executors import executor_for
    from ablate.study.final import make_final
    from ablate.study.preview import preview_study, show_arms
    from ablate.study.running import open_study, run_study

    with application.multirun():
        study = open_study(
            Planner(application.composer), path, file, [str(override.input_line) for override in overrides]
        )
        if final:
            make_final(study)
        executor = executor_for(application)
        if dry_run:
            preview_study(study, dry_run.devices, as_json=dry_run.as_json)
            return None
        show_arms(study)
        return run_study(study, executor, command)
