"""`ablate -m` and `ablate sweep`, from Hydra's settings to a report."""

from collections.abc import Sequence
from dataclasses import dataclass

from ablate.config.application import Application
from ablate.config.overrides import axes
from ablate.errors import UsageError
from ablate.execute.hydra_task import HydraTask
from ablate.study.file import find, load_plugins, read


@dataclass(frozen=True)
class DryRun:
    """Show the plan, and train nothing."""

    as_json: bool = False
    devices: int | None = None  # to give the time on; None: this machine's

    @classmethod
    def asked(cls, dry_run: bool, as_json: bool, devices: int | None) -> "DryRun | None":
        if as_json and not dry_run:
            raise UsageError("--json goes with --dry-run. For a sweep's results: ablate report --json")
        if devices is not None and not dry_run:
            raise UsageError("--devices goes with --dry-run. To choose GPUs: hydra.launcher.devices=[0,1]")
        if devices is not None and devices < 1:
            raise UsageError(f"--devices {devices} should be at least 1.")
        return cls(as_json, devices) if dry_run else None


def multirun(application: Application, command: str, dry_run: DryRun | None) -> None:
    """`command` is recorded in the report, as the way to reproduce it."""
    sweeper = application.sweeper
    if sweeper and "file" in sweeper:
        dry_run = dry_run or DryRun.asked(sweeper["dry_run"], sweeper["json"], None)
        sweep(application, sweeper["file"], sweeper["settings"], command, dry_run)
        return
    overrides = application.composer.parse([*application.swept_by_files, *application.run_overrides])
    if sweeper is None:
        if dry_run:
            raise UsageError("--dry-run cannot tell what another hydra/sweeper would train.")
        if application.config.hydra.runtime.choices["hydra/sweeper"] == "basic":
            axes(overrides)  # it lists every run too
        application.hand_to_sweeper(HydraTask(application.loader))
        return
    grid = axes(overrides)  # a sweep that is too large is refused without waiting for torch

    from ablate.config.planner import Planner
    from ablate.execute.executors import executor_for
    from ablate.study.multirun import Multirun
    from ablate.study.preview import preview_multirun

    with application.multirun():
        planned, executor = Multirun(Planner(application.composer), grid, command), executor_for(application)
        if dry_run:
            preview_multirun(planned, dry_run.devices, as_json=dry_run.as_json)
        else:
            planned.run(executor)


def sweep(application: Application, name: str, settings: Sequence[str], command: str, dry_run: DryRun | None) -> None:
    """`settings` replace the file's own keys."""
    path = find(name)
    file = read(path, settings)
    load_plugins(path, file)
    overrides = application.composer.parse([*application.swept_by_files, *application.run_overrides])
    if several := [override.input_line for override in overrides if override.is_sweep_override()]:
        raise UsageError(f"{several[0]} has several values. In a sweep they belong in the file, as arms or a ladder.")
    if application.sweeper is None:
        raise UsageError("hydra/sweeper has no effect on `ablate sweep`, whose file says what to train.")

    from ablate.config.planner import Planner
    from ablate.execute.executors import executor_for
    from ablate.study.preview import preview_study, show_arms
    from ablate.study.running import open_study, run_study

    with application.multirun():
        study = open_study(
            Planner(application.composer), path, file, [str(override.input_line) for override in overrides]
        )
        executor = executor_for(application)
        if dry_run:
            preview_study(study, dry_run.devices, as_json=dry_run.as_json)
        else:
            show_arms(study)
            run_study(study, executor, command)
