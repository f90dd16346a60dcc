"""Uploading offline wandb runs."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from ablate.errors import UsageError
from ablate.records.listing import list_runs
from ablate.records.sweep_folder import SweepFolder, sweeps_in
from ablate.tracking.connection import logged_in

_FILES_PER_CALL = 200


@dataclass
class Synced:
    """Folders of runs, by what became of their offline logs."""

    uploaded: list[str] = field(default_factory=list)
    already_uploaded: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    still_running: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    output: str = ""


def sync(path: Path) -> Synced:
    """`wandb sync` finds no logs this deep, and uploads nothing at all if one of them is empty."""
    runs, result = list_runs(path), Synced()
    result.still_running = [str(run.folder.path) for run in runs if run.folder and run.status == "running"]
    folders = [run.folder.path for run in runs if run.folder and run.status != "running"]
    sweeps = [SweepFolder(path)] if SweepFolder(path).exists() else sweeps_in(path)
    folders += [sweep.path for sweep in sweeps]
    waiting: dict[Path, list[Path]] = {}
    for folder in dict.fromkeys(folders):
        # A resumed run has a log for each start, and their names sort by time.
        logs = sorted(folder.glob("wandb/offline-run-*/run-*.wandb"))
        whole = [log for log in logs if _has_a_record(log)]
        if len(whole) < len(logs):
            result.empty.append(str(folder))
        if unsent := [log for log in whole if not _is_synced(log)]:
            waiting[folder] = unsent
        elif whole:
            result.already_uploaded.append(str(folder))
    if waiting:
        result.output = _upload([log for logs in waiting.values() for log in logs])
    for folder, logs in waiting.items():
        (result.uploaded if all(map(_is_synced, logs)) else result.failed).append(str(folder))
    if not result.failed and logged_in():
        from ablate.tracking.dashboard import save_view

        for sweep in sweeps:
            if (published := sweep.published()) and (sweep.path in waiting or not published.view_url):
                save_view(sweep)
    return result


def _has_a_record(log: Path) -> bool:
    """A log starts with 7 bytes, and then each record with 7 more: a checksum, its length and its type."""
    with log.open("rb") as file:
        start = file.read(14)
    return len(start) == 14 and log.stat().st_size >= 14 + int.from_bytes(start[11:13], "little")


def _upload(logs: list[Path]) -> str:
    if not logged_in():
        raise UsageError("ablate sync needs a wandb login: run `wandb login` or set WANDB_API_KEY.")
    output = ""
    for start in range(0, len(logs), _FILES_PER_CALL):
        batch = logs[start : start + _FILES_PER_CALL]
        output += _wandb_sync(batch)
        # One unreadable log holds back the whole call, so whatever is left gets a call of its own.
        output += "".join(_wandb_sync([log]) for log in batch if len(batch) > 1 and not _is_synced(log))
    return output


def _wandb_sync(logs: list[Path]) -> str:
    command = [sys.executable, "-m", "wandb", "sync", "--yes", *(str(log.absolute()) for log in logs)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    for line in done.stderr.splitlines():
        if "ends with an incomplete record" in line:  # a kill tore it, and all before the tear has gone up
            for log in (log for log in logs if log.parent.name in line):
                _marker(log).touch()
    return done.stdout + done.stderr


def _marker(log: Path) -> Path:
    return log.with_name(f"{log.name}.synced")


def _is_synced(log: Path) -> bool:
    return _marker(log).exists()
