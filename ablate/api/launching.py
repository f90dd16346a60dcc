"""Training a run or a sweep from Python, through the same functions that the commands call."""

import os
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ablate.api.own_parts import adopt_own_parts
from ablate.api.results import Run, Sweep, open_sweep
from ablate.api.separate import sweep_in_new_process
from ablate.errors import Interrupted, UsageError
from ablate.records.run import RunFolder
from ablate.spec import options_in
from ablate.study.commands import SweepRequest
from ablate.study.file import as_text
from ablate.terminal import log_to_terminal

Folder = str | os.PathLike[str]


def train(overrides: Sequence[str] = (), *, config_dir: Folder | None = None, config_name: str | None = None) -> Run:
    """What `ablate OVERRIDES` does, in this process. A divergence is a result, and a failure raises RunFailed."""
    _check_overrides("train", overrides)
    import torch

    from ablate.config.planner import open_planner
    from ablate.execute.run import run

    log_to_terminal()
    refused = adopt_own_parts()
    planner, lines = open_planner(overrides, config_dir, config_name)
    for part in options_in(planner.spec(lines)):
        if type(part) in refused:
            raise UsageError(refused[type(part)])
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad():  # the caller's random numbers go on undisturbed
            folder: RunFolder = run(planner.job(lines))[0]
    except Interrupted as stop:
        raise (KeyboardInterrupt() if stop.signum == signal.SIGINT else SystemExit(128 + stop.signum)) from None
    return Run(folder)


def sweep(
    sweep: Folder | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    final: bool = False,
    config_dir: Folder | None = None,
    config_name: str | None = None,
) -> Sweep:
    """What `ablate sweep` does, for a shipped sweep's name, a sweep file's path, or a dict with its content.

    The launcher runs in a new process, since it forks, and a process that has used CUDA or torch's threads cannot.
    """
    _check_overrides("sweep", overrides)
    source = as_text(sweep) if isinstance(sweep, Mapping) else os.fspath(sweep)
    request = SweepRequest(
        source=source,
        arguments=list(overrides),
        command=_command(source, overrides, final, config_dir, config_name),
        final=final,
        config_dir=None if config_dir is None else os.fspath(config_dir),
        config_name=config_name,
    )
    refused = adopt_own_parts()
    try:
        result = open_sweep(sweep_in_new_process(request))
    except UsageError as error:  # the launcher knows nothing of a part that could not be sent to it
        reasons = [reason for option, reason in refused.items() if repr(option.kind) in str(error)]
        raise UsageError(reasons[0] if reasons else str(error)) from None
    if "ipykernel" in sys.modules:
        from IPython.display import display

        display(result)
    return result


def _check_overrides(function: str, overrides: Sequence[str]) -> None:
    if isinstance(overrides, str):
        raise UsageError(f"{function} takes a list of overrides, such as {overrides.split()!r}.")
    if isinstance(overrides, Mapping) or not all(isinstance(line, str) for line in overrides):
        raise UsageError(f'{function} takes a list of overrides as text, such as ["size=micro", "seed=1"].')


def _command(
    source: str | dict[str, Any], overrides: Sequence[str], final: bool, config_dir: Folder | None, name: str | None
) -> str:
    """What the report gives as the way to reproduce it."""
    flags = {"config_dir": config_dir and os.fspath(config_dir), "config_name": name}
    if isinstance(source, str):
        words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items() if value]
        return shlex.join(["ablate", "sweep", source, *overrides, *words, *(["--final"] if final else [])])
    named = [f"{key}={value!r}" for key, value in {**flags, "final": final}.items() if value]
    return f"ablate.sweep({', '.join([repr(source), repr(list(overrides)), *named])})"
