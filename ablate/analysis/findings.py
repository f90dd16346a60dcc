"""report.json: everything that a sweep found, with the figure of every run that it rests on."""

from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from ablate.analysis.tuning import Tuning
from ablate.analysis.verdict import Verdict
from ablate.records.files import Stored
from ablate.records.sweep_folder import Ending, Prediction, factors_of, labelled

LimitKind = Literal[
    "scale",
    "repeated_text",
    "not_tuned",
    "tuning",
    "matching",
    "unequal_text",
    "divergence_rate",
    "unsolved_rate",
    "unpaired",
    "seeds_added",
    "mixed_code",
    "mixed_precision",
    "timing",
    "stopped",
    "screening",
    "unstable",
    "multiplier",
    "carried_rate",
    "ideas_tried",
]


class RunFigure(BaseModel):
    seed: int
    status: str
    value: float | None
    folder: str | None
    lr: float | None = None


class ArmFindings(BaseModel):
    name: str
    rung: str
    condition: str = ""
    baseline: bool
    overrides: list[str]
    factors: dict[str, str] = {}
    matched: list[str]
    remainder: float | None
    paired_share: float | None = None
    screened_out: bool = False
    predicted: bool = False
    lr: float | None
    tuning: Tuning | None
    runs: list[RunFigure]
    mean: float | None
    sd: float | None
    params: int | None
    params_non_embedding: int | None
    params_active: int | None = None
    flops_per_token: int | None
    kv_bytes_per_token: float | None
    tokens_per_s: float | None
    peak_memory_bytes: int | None
    kernel: str | None
    loss: float | None = None  # the mean over the seeds, whatever the metric
    measures: dict[str, float] = {}  # medians over the seeds

    @property
    def label(self) -> str:
        return labelled(self.name, self.rung)


class Effect(BaseModel):
    """An arm against its baseline, at one rung or over all of them, or an interaction between factors."""

    arm: str
    rung: str
    baseline: str
    verdict: Verdict
    reason: str
    difference: float | None
    interval: tuple[float, float] | None
    p_value: float | None
    seeds: int
    seeds_needed: int | None
    differences: list[float | None]  # one for each seed
    at_baseline_rate: float | None = None  # the difference on the tuning seed, had the arm not been tuned
    confidence: float | None = None  # of its interval; None: the report's
    tuning_error: float | None = None  # the standard error that tuning adds
    looks: list[tuple[int, float, float]] = []  # the seeds and the interval at each look

    @property
    def label(self) -> str:
        return labelled(self.arm, self.rung)


class Trend(BaseModel):
    """How an arm's effect changes along a ladder, per tenfold of `against`."""

    arm: str
    condition: str = ""
    against: str
    x: list[float]
    rungs: list[str]
    slope: float | None
    interval: tuple[float, float] | None


class Disagreement(BaseModel):
    """The two rungs or conditions between which an arm's effect differs most clearly."""

    arm: str
    rungs: tuple[str, str]
    difference: float  # the effect at the first, minus that at the second
    interval: tuple[float, float]


class Factor(BaseModel):
    value: float
    interval: tuple[float | None, float | None]  # None: it goes on past the data


class Bound(BaseModel):
    side: Literal["under", "over"]
    value: float


class Multiplier(BaseModel):
    """The compute that the baseline would need to match an arm, as a multiple of three things."""

    arm: str
    rung: str
    condition: str = ""
    flops: float  # of the baseline's run at this rung
    per_run: Factor | None = None  # of the baseline's own
    per_flop: Factor | None = None  # of the arm's FLOPs
    per_second: Factor | None = None  # of the arm's time
    step_time: Factor | None = None  # the arm's, over the baseline's
    seeds: int = 0
    is_extrapolated: bool = False
    reason: str = ""  # why there is none
    per_flop_bound: Bound | None = None  # where there is none because the arm lies far beyond the baseline's runs

    @property
    def label(self) -> str:
        return labelled(self.arm, self.rung)


class MultiplierTrend(BaseModel):
    arm: str
    condition: str = ""
    rungs: list[str]
    per_tenfold: Factor  # by which the multiplier per FLOP changes with ten times the compute


class CheckedPrediction(Prediction):
    measured_loss: float | None = None
    measured_difference: float | None = None
    loss_held: bool | None = None
    difference_held: bool | None = None
    sign_held: bool | None = None


class Transfer(BaseModel):
    """An arm's best learning rate on the smallest rung, and on the next."""

    arm: str
    rungs: tuple[str, str]
    rates: tuple[float | None, float | None]
    held: bool
    not_reached: list[str] = []  # the rungs that lay too far up to carry it to, though it held


class ComputePoint(BaseModel):
    arm: str
    rung: str
    condition: str = ""
    flops: float
    seconds: float | None
    loss: float


class Scale(BaseModel):
    multipliers: list[Multiplier] = []
    trends: list[MultiplierTrend] = []
    predictions: list[CheckedPrediction] = []
    transfers: list[Transfer] = []
    points: list[ComputePoint] = []

    def flops_of(self, rung: str, arm: str) -> float | None:
        """An arm's own FLOPs. With `worth`, a baseline's shorter and longer runs come later, under the same name."""
        return next((point.flops for point in self.points if (point.rung, point.arm) == (rung, arm)), None)


class Verdicts(NamedTuple):
    comparisons: list[Effect]
    interactions: list[Effect]
    pooled: list[Effect]
    disagreements: list[Disagreement]
    margin: float
    confidence: float


class Findings(Stored):
    name: str
    question: str
    answer: str
    answer_paragraphs: list[str] = Field(default_factory=list)  # the same text, with the verdicts first
    command: str
    design: str
    metric: str
    title: str = "Final validation loss"
    unit: str
    higher_is_better: bool = False
    loss_unit: str = "nats per token"
    margin: float
    confidence: float  # of the strictest interval, after the correction
    rule: int = 1
    sequential: bool = False
    ending: Ending | None = None
    match: str
    complete: bool
    arms: list[ArmFindings]
    comparisons: list[Effect]
    interactions: list[Effect]
    pooled: list[Effect] = Field(default_factory=list)
    disagreements: list[Disagreement] = Field(default_factory=list)
    trends: list[Trend]
    scale: Scale = Field(default_factory=Scale)
    ideas_tried: int | None = None  # against its baseline, in all sweeps of its output folder
    is_final: bool = False
    limits: list[str]
    limit_kinds: list[LimitKind] = Field(default_factory=list)  # one for each of `limits`

    @model_validator(mode="after")
    def _with_factors(self) -> Self:
        """Release fcb79f9 stored a factorial's levels only as each arm's overrides."""
        for arm in self.arms:
            if self.design == "factorial" and not arm.factors:
                arm.factors = factors_of(arm.overrides)
        return self

    @property
    def paragraphs(self) -> list[str]:
        """The answer as it is shown. A report that stored no paragraphs is shown as one."""
        return self.answer_paragraphs or [self.answer]

    @property
    def folders(self) -> set[str]:
        """The runs that its verdicts rest on."""
        return {run.folder for arm in self.arms for run in arm.runs if run.folder}

    @property
    def results(self) -> int:
        """How many runs with a result it rests on."""
        tunings = [arm.tuning for arm in self.arms if arm.tuning]
        tuning_runs = sum(tuning.runs or sum(point.runs for point in tuning.points) for tuning in tunings)
        return tuning_runs + sum(run.status in ("finished", "diverged") for arm in self.arms for run in arm.runs)
