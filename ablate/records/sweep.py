"""One sweep's folder: what was asked, and which runs answer it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from ablate.errors import UsageError
from ablate.records.files import Stored, remove, slug
from ablate.records.store import Found, Store

Stage = Literal["tune", "confirm", "stress"]
PLOTS = (
    "forest",
    "ladder",
    "loss",
    "difference",
    "grad_norm",
    "rates",
    "logit_by_rate",
    "max_logit",
    "log_z",
    "accuracy",
    "by_position",
    "kv_bytes",
)


class Arm(BaseModel):
    name: str
    rung: str = ""  # of a ladder; each rung has its own baseline
    baseline: bool
    overrides: list[str]
    matched: list[str] = []  # the overrides that matching added
    remainder: float | None = None  # the relative difference that it left
    seeds: list[int]  # to confirm on, paired by position with the baseline's
    grid: list[float] = []  # the rates first tried, if it is tuned

    @property
    def label(self) -> str:
        return labelled(self.name, self.rung)


class Interaction(BaseModel):
    name: str
    rung: str
    weights: dict[str, int]  # by arm


class Entry(BaseModel):
    """A run that the sweep wants. Its folder is found by identity, since other sweeps may share it."""

    hash: str
    code: str
    label: str
    overrides: list[str]
    seed: int
    lr: float
    arm: str
    rung: str
    stage: Stage
    error: str | None = None  # why it was refused before it had a folder


class SweepRecord(Stored):
    """sweep.json. docs/formats.md describes each key."""

    name: str
    question: str
    command: str = ""
    asked: str = ""  # a hash that tells this use of a sweep file from another of the same name
    design: str
    match: str = "none"
    metric: str | None = None  # None: the validation loss
    margin: float | None = None  # None: the metric's own
    arms: list[Arm]
    interactions: list[Interaction] = Field(default_factory=list)
    runs: list[Entry] = Field(default_factory=list)
    earlier_seed_counts: list[int] = Field(default_factory=list)


class Published(Stored):
    """wandb.json: what stands for the sweep in wandb, so that a rerun updates it."""

    project: str
    entity: str | None
    summary_id: str
    view_url: str | None = None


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

    def published(self) -> Published | None:
        return Published.read(self.path / "wandb.json") if (self.path / "wandb.json").exists() else None

    def write_published(self, published: Published) -> None:
        published.write(self.path / "wandb.json")

    def plot(self, name: str) -> Path:
        return self.path / f"{name}.png"

    def plots(self) -> list[Path]:
        return [self.plot(name) for name in PLOTS if self.plot(name).exists()]

    def discard(self) -> None:
        remove(self.path)

    def runs(self, record: SweepRecord) -> list[tuple[Entry, Found | None]]:
        store = self.store
        return [(entry, store.find(entry.hash, entry.code)) for entry in record.runs]


def labelled(name: str, rung: str) -> str:
    return f"{name} at {rung}" if rung else name


def sweeps_in(root: Path) -> list[SweepFolder]:
    """Oldest first."""
    records = sorted(root.glob("sweeps/*/sweep.json"), key=lambda path: path.stat().st_mtime)
    return [SweepFolder(path.parent) for path in records]


def sweep_at(path: Path) -> SweepFolder:
    """The sweep in this folder, or the latest in this output folder."""
    if SweepFolder(path).exists():
        return SweepFolder(path)
    if not (sweeps := sweeps_in(path)):
        missing = "holds no sweep" if path.is_dir() else "does not exist"
        raise UsageError(f"{path} {missing}. Name a folder in OUTPUT_DIR/sweeps/, or OUTPUT_DIR for the latest.")
    return sweeps[-1]


def output_folder(path: Path) -> Store:
    if not (path / "runs").is_dir() and not (path / "sweeps").is_dir():
        missing = "holds no runs" if path.is_dir() else "does not exist"
        raise UsageError(f"{path} {missing}. Name an output folder, a sweep's folder or a run's folder.")
    return Store(path)
