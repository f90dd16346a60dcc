"""One sweep's folder: what was asked, and which runs answer it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ablate.errors import UsageError
from ablate.records.files import Stored, remove, slug
from ablate.records.store import Found, Store


class Entry(BaseModel):
    """A run that the sweep wants. Its folder is found by identity, since other sweeps may share it."""

    hash: str
    code: str
    label: str
    overrides: list[str]
    seed: int
    lr: float
    arm: str
    stage: Literal["tune", "confirm"] = "confirm"
    error: str | None = None  # why it was refused before it had a folder


class SweepRecord(Stored):
    """sweep.json. docs/formats.md describes each key."""

    name: str
    command: str
    runs: list[Entry]


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @classmethod
    def named(cls, root: Path, name: str) -> "SweepFolder":
        return cls(root / "sweeps" / slug(name, 100))

    @property
    def store(self) -> Store:
        return Store(self.path.absolute().parent.parent)

    def exists(self) -> bool:
        return (self.path / "sweep.json").is_file()

    def record(self) -> SweepRecord:
        return SweepRecord.read(self.path / "sweep.json")

    def write_record(self, record: SweepRecord) -> None:
        record.write(self.path / "sweep.json")

    def discard(self) -> None:
        remove(self.path)

    def runs(self, record: SweepRecord) -> list[tuple[Entry, Found | None]]:
        store = self.store
        return [(entry, store.find(entry.hash, entry.code)) for entry in record.runs]


def sweeps_in(root: Path) -> list[SweepFolder]:
    """Oldest first."""
    records = sorted(root.glob("sweeps/*/sweep.json"), key=lambda path: path.stat().st_mtime)
    return [SweepFolder(path.parent) for path in records]


def output_folder(path: Path) -> Store:
    if not (path / "runs").is_dir() and not (path / "sweeps").is_dir():
        missing = "holds no runs" if path.is_dir() else "does not exist"
        raise UsageError(f"{path} {missing}. Name an output folder, a sweep's folder or a run's folder.")
    return Store(path)
