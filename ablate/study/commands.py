"""`ablate -m` and `ablate sweep`, from Hydra's settings to a report."""

from collections.abc import Sequence

from ablate.config.application import Application
from ablate.config.overrides import axes
from ablate.errors import UsageError
from ablate.execute.hydra_task import HydraTask
from ablate.study.file import find, load_plugins, read


def multirun(application: Application, command: str) -> None:
    """`command` is recorded in the report, as the way to reproduce it."""
    sweeper = application.sweeper
    if sweeper and "file" in sweeper:
        sweep(application, sweeper["file"], sweeper["settings"], command, sweeper["dry_run"], sweeper["json"])
        return
    overrides = application.composer.parse([*application.swept_by_files, *application.run_overrides])
    if sweeper is None:
        if application.config.hydra.runtime.choices["hydra/sweeper"] == "basic":
            axes(overrides)  # it lists every run too
        application.hand_to_sweeper(HydraTask(application.loader))
        return
    grid = axes(overrides)  # a sweep that is too large is refused without waiting for torch

    from ablate.config.planner import Planner
    from ablate.execute.executors import executor_for
    from ablate.study.multirun import Multirun

    with application.multirun():
        Multirun(Planner(application.composer), grid, command).run(executor_for(application))


def sweep(
    application: Application, name: str, settings: Sequence[str], command: str, dry_run: bool, as_json: bool
) -> None:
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
    from ablate.study.plan import Study
    from ablate.study.preview import preview
    from ablate.study.running import run_study

    with application.multirun():
        study = Study(Planner(application.composer), path, file, [str(override.input_line) for override in overrides])
        executor = executor_for(application)
        preview(study, with_estimate=dry_run, as_json=as_json)
        if not dry_run:
            run_study(study, executor, command)
