"""The runs that a folder named by the user stands for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ablate.records.configs import deciding
from ablate.records.files import Damaged, output_root
from ablate.records.run import RunFolder, RunRecord
from ablate.records.store import Store
from ablate.records.sweep_folder import Entry, SweepFolder, output_folder, readable_sweeps


@dataclass(frozen=True)
class Listed:
    label: str
    status: str  # a run's status, or queued, or damaged
    folder: RunFolder | None = None
    record: RunRecord | None = None
    error: str | None = None
    overrides: tuple[str, ...] = ()
    is_superseded: bool = False  # whether it failed, and the same run has had a result since


def list_runs(path: Path) -> list[Listed]:
    """The runs of a run's folder, a sweep's folder or an output folder, with those that have not started."""
    if RunFolder(path).exists():
        return [_of_folder(Store(output_root(path, "runs")), RunFolder(path))]
    if SweepFolder(path).exists():
        return list_entries(SweepFolder(path).store, SweepFolder(path).record().runs)
    store = output_folder(path)
    started = [_of_folder(store, folder) for folder in store.folders()]
    return _marking_superseded(started + list_entries(store, list(_waiting(path, started))))


def _marking_superseded(runs: list[Listed]) -> list[Listed]:
    """A mended plug-in or data file gives the same overrides another hash, and the failed folder stays."""
    done = [run.record for run in runs if run.record and run.record.done]
    answered = {record.hash for record in done} | {deciding(record.overrides) for record in done}

    def is_answered(run: Listed) -> bool:
        if run.record:
            return run.record.hash in answered or deciding(run.record.overrides) in answered
        return deciding(run.overrides) in answered

    return [replace(run, is_superseded=True) if run.status == "failed" and is_answered(run) else run for run in runs]


def list_entries(store: Store, entries: list[Entry]) -> list[Listed]:
    """Each run once, though several arms may share it."""
    first = {entry.hash: entry for entry in reversed(entries)}
    return [_of_entry(store, entry) for entry in entries if first[entry.hash] is entry]


def _waiting(root: Path, started: list[Listed]) -> Iterator[Entry]:
    seen = {(run.record.hash, run.record.code) for run in started if run.record}
    damaged = {run.folder.path.name.rpartition("-")[2] for run in started if run.folder and not run.record}
    seen |= {(run.record.hash, old.code) for run in started if run.record for old in run.record.earlier_numerics}
    for _, sweep in readable_sweeps(root):
        for entry in sweep.runs:
            if (entry.hash, entry.code) not in seen and entry.hash not in damaged:
                seen.add((entry.hash, entry.code))
                yield entry


def _of_folder(store: Store, folder: RunFolder) -> Listed:
    try:
        record = store.read(folder)
    except Damaged as error:
        return Listed(folder.path.name, "damaged", folder, error=str(error))
    return Listed(record.label, record.status, folder, record, record.error)


def _of_entry(store: Store, entry: Entry) -> Listed:
    try:
        found = store.find(entry.hash, entry.code, entry.folder)
    except Damaged as error:
        return Listed(entry.label, "damaged", error=str(error))
    if found is None:
        return Listed(
            entry.label, "failed" if entry.error else "queued", error=entry.error, overrides=tuple(entry.overrides)
        )
    folder, record = found
    return Listed(entry.label, record.status, folder, record, record.error)
