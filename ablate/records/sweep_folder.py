"""One sweep's folder: what was asked, and which runs answer it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import BaseModel, Field, model_validator

from ablate.errors import UsageError
from ablate.records.files import Stored, locked, output_root, remove, remove_drafts, slug
from ablate.records.store import Found, Store

Stage = Literal["tune", "screen", "confirm", "stress", "worth"]
Ending = Literal["decided", "seeds", "budget"]  # every verdict is in, or the seeds or the budget ran out
PLOTS = (
    "forest",
    "ladder",
    "compute",
    "worth",
    "best_rate",
    "loss",
    "difference",
    "grad_norm",
    "rates",
    "logit_by_rate",
    "max_logit",
    "log_z",
    "parts",
    "accuracy",
    "by_position",
    "kv_bytes",
)


class TunedKey(BaseModel):
    key: str
    low: float
    high: float
    is_logarithmic: bool
    is_whole: bool


class SearchPlan(BaseModel):
    """How an arm is tuned."""

    follows_baseline: bool  # whether its learning rate starts from the baseline's best
    has_own_grid: bool = False
    keys: list[TunedKey] = []  # empty where the learning rate alone is tuned, from the arm's `grid`
    # Another arm, as (rung, name). This one starts from its best rate, or takes that rate with no runs of its own.
    source: tuple[str, str] | None = None
    takes_rate: Literal["never", "if_held", "always"] = "never"


class Arm(BaseModel):
    name: str
    rung: str = ""  # its ladder's rung and its condition, as one name; each has its own baseline
    ladder_rung: str = ""
    condition: str = ""
    hash: str = ""  # of its run at its first seed and its configured values
    baseline: bool
    overrides: list[str]
    factors: dict[str, str] = {}  # in a factorial, the level of each factor
    matched: list[str] = []  # the overrides that matching added
    remainder: float | None = None  # the relative difference that it left
    seeds: list[int]  # to confirm on, paired by position with the baseline's
    grid: list[float] = []  # the rates first tried, if it is tuned
    search: SearchPlan | None = None
    paired_share: float | None = None  # of its weights, that start as the baseline's do
    idea: str = ""  # the same for all its runs, whatever their seed and learning rate
    flops: int = 0  # of one run; 0: not recorded
    predicted: bool = False  # whether its rung is predicted from the others before it trains

    @property
    def cell(self) -> tuple[str, str]:
        return self.rung, self.name

    @property
    def phase(self) -> str:
        """The ladder comes first. Each predicted rung is then trained and judged by itself."""
        return self.ladder_rung if self.predicted else ""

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
    setting: dict[str, float] = {}  # the value of each key that is tuned
    arm: str
    rung: str
    stage: Stage
    folder: str | None = None  # its name, once it is known
    stale: list[str] = []  # why the run is stale, where stale=reuse accepted it
    error: str | None = None  # why it was refused before it had a folder


class Final(BaseModel):
    """What a sweep under --final is judged on."""

    first_seed: int
    val_skip: int
    val_bytes: int
    caveat: str = ""  # why earlier runs may have been scored on the text that it is judged by


class SweepRecord(Stored):
    """sweep.json. docs/formats.md describes each key."""

    latest_format: ClassVar[int] = 3

    name: str
    question: str
    command: str = ""
    design: str
    match: str = "none"
    metric: str | None = None  # None: the validation loss
    margin: float | None = None  # None: the metric's own
    rule: Literal[1, 2] = 1  # of tuning and judging; 1 is that of release fcb79f9, and 2 needs format 2
    plan: Literal[1, 2] = 1  # 1: rungs and first rates are as configured; 2: rungs share their text and any trunk
    loss: str = "val_loss"  # the metric that losses are judged in
    sequential: bool = False  # whether seeds are added until a verdict; each arm's `seeds` are then the most
    tune_extensions: int | None = None  # None: not recorded
    tune_budget: int | None = None
    screen: int | None = None
    most_runs: int | None = None
    most_seconds: float | None = None
    seconds: float = 0.0  # spent on training so far, over all commands
    trained_runs: int = 0  # in that time
    screening: dict[str, float | None] = Field(default_factory=dict)  # each arm's score, best first
    ending: Ending | None = None
    arms: list[Arm]
    budgets: list[Arm] = Field(default_factory=list)  # for `worth`: each baseline, trained for less and for longer
    final: Final | None = None
    scored_on: str | None = None  # the hash of the task or the text that its metric is a score on
    interactions: list[Interaction] = Field(default_factory=list)
    runs: list[Entry] = Field(default_factory=list)
    earlier_seed_counts: list[int] = Field(default_factory=list)

    @model_validator(mode="after")
    def _with_factors(self) -> Self:
        """Release fcb79f9 stored a factorial's levels only as each arm's overrides."""
        for arm in self.arms:
            if self.design == "factorial" and not arm.factors:
                arm.factors = factors_of(arm.overrides)
        return self

    @property
    def has_searches(self) -> bool:
        """Whether the protocol chose its settings and seeds as it went, and did not take them from a fixed grid."""
        return self.rule > 1 and self.design != "multirun" and self.metric != "sensitivity"

    @property
    def phases(self) -> list[str]:
        return list(dict.fromkeys(["", *(arm.phase for arm in self.arms)]))

    @property
    def screened_out(self) -> list[str]:
        return list(self.screening)[self.screen :]

    @property
    def seed_count(self) -> int:
        return max((len(arm.seeds) for arm in self.arms), default=0)


class Prediction(BaseModel):
    """What the ladder says of an arm at a larger rung. The intervals are for the true values."""

    arm: str
    rung: str
    loss: float | None = None
    loss_interval: tuple[float, float] | None = None
    difference: float | None = None  # from the baseline
    difference_interval: tuple[float, float] | None = None
    reason: str = ""  # why there is none
    made: str = ""  # when, in UTC
    is_blind: bool = True  # whether no run of that rung had begun


class Predictions(Stored):
    """predictions.json. An entry is never replaced once a run of its rung has begun."""

    predictions: list[Prediction] = Field(default_factory=list)


class Precision(Stored):
    """precision.json: what `train.precision=auto` means for every run of the sweep."""

    precision: str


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
        return Store(output_root(self.path, "sweeps"))

    def exists(self) -> bool:
        return (self.path / "sweep.json").is_file()

    def record(self) -> SweepRecord:
        return SweepRecord.read(self.path / "sweep.json")

    def write_record(self, record: SweepRecord) -> None:
        record.write(self.path / "sweep.json")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep the folder's files for this process alone, and clear what a killed writer left."""
        with locked(self.path / ".writing"):
            remove_drafts(self.path)
            yield

    @property
    def live_mark(self) -> Path:
        """The file that each command holds `in_use` while it trains this sweep."""
        return self.path / ".live"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    def precision(self) -> str | None:
        path = self.path / "precision.json"
        return Precision.read(path).precision if path.exists() else None

    def agree_on_precision(self, proposed: str) -> str:
        """The sweep's precision, which is the first one that anyone proposed."""
        with self.writing():
            if agreed := self.precision():
                return agreed
            Precision(precision=proposed).write(self.path / "precision.json")
            return proposed

    def predictions(self) -> list[Prediction]:
        path = self.path / "predictions.json"
        return Predictions.read(path).predictions if path.exists() else []

    def write_predictions(self, predictions: list[Prediction]) -> None:
        with self.writing():
            Predictions(predictions=predictions).write(self.path / "predictions.json")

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
        return [(entry, store.find(entry.hash, entry.code, entry.folder)) for entry in record.runs]


def labelled(name: str, rung: str) -> str:
    return f"{name} at {rung}" if rung else name


def factors_of(levels: Iterable[str]) -> dict[str, str]:
    """Overrides of the form FACTOR=LEVEL, as a mapping."""
    return {factor: level for factor, _, level in (override.partition("=") for override in levels)}


def sweeps_in(root: Path) -> list[SweepFolder]:
    """The sweeps of an output folder, oldest first."""
    records = sorted(root.glob("sweeps/*/sweep.json"), key=lambda path: path.stat().st_mtime)
    return [SweepFolder(path.parent) for path in records]


def readable_sweeps(root: Path) -> Iterator[tuple[SweepFolder, SweepRecord]]:
    """The same with their records, for a caller to whom no one sweep matters."""
    for folder in sweeps_in(root):
        with suppress(UsageError):
            yield folder, folder.record()


def sweep_at(path: Path) -> SweepFolder:
    """The sweep in this folder, or the latest in this output folder."""
    if SweepFolder(path).exists():
        return SweepFolder(path)
    if not (sweeps := sweeps_in(path)):
        missing = "holds no sweep" if path.is_dir() else "does not exist"
        raise UsageError(f"{path} {missing}. Name a folder in OUTPUT_DIR/sweeps/, or OUTPUT_DIR for the latest.")
    return sweeps[-1]


def output_folder(path: Path, allowed: str = "an output folder, a sweep's folder or a run's folder") -> Store:
    if not (path / "runs").is_dir() and not (path / "sweeps").is_dir():
        missing = "holds no runs" if path.is_dir() else "does not exist"
        raise UsageError(f"{path} {missing}. Name {allowed}.")
    return Store(path)
