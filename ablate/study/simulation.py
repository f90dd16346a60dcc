"""The real protocol, with a function in the place of training."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ablate.analysis.contrasts import contrasts_of
from ablate.analysis.evidence import Outcome
from ablate.analysis.findings import CheckedPrediction, Multiplier
from ablate.analysis.fits import RATE
from ablate.analysis.metrics import LOSSES
from ablate.analysis.prediction import checked, predict
from ablate.analysis.replay import screened_out
from ablate.analysis.verdict import Comparison
from ablate.analysis.worth import Trained, has_curve, multipliers
from ablate.config.composer import Composer
from ablate.config.planner import Planner
from ablate.data.codecs import ByteCodec
from ablate.data.corpus import Corpus
from ablate.data.tasks import Task
from ablate.data.tokens import Shard, Tokens
from ablate.errors import UsageError
from ablate.jobs.run_spec import RunSpec
from ablate.records.sweep_folder import Prediction, SweepRecord, labelled
from ablate.spec import digest, flatten
from ablate.study.file import SweepFile, find, from_values, load_plugins, read
from ablate.study.plan import Study
from ablate.study.protocol import Protocol, follow
from ablate.study.trials import Results, Round, Trial


class Config(Mapping[str, Any]):
    """A run's config, as `config["optimizer.lr"]`, `config["optimizer"]["lr"]` or `config.optimizer.lr`."""

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self._leaves = leaves

    def __getitem__(self, key: str) -> Any:
        if key in self._leaves:
            return self._leaves[key]
        inside = {
            name.removeprefix(f"{key}."): value for name, value in self._leaves.items() if name.startswith(f"{key}.")
        }
        if not inside:
            raise KeyError(key)
        return Config(inside)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self:
            raise AttributeError(key)
        return self[key]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name.partition(".")[0] for name in self._leaves))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return f"Config({dict(self._leaves)})"


@dataclass(frozen=True)
class SimulatedRun:
    arm: str
    lr: float
    seed: int
    rung: str  # "" with no ladder
    condition: str  # "" with no `across`
    config: Config = field(repr=False, compare=False)
    flops: int = 0  # of the whole run


@dataclass(frozen=True)
class Simulation:
    """With a ladder or `across`, an arm's name gives its pooled verdict, and "ARM at RUNG" the one at a rung."""

    comparisons: dict[str, Comparison]
    interactions: dict[str, Comparison]
    run_count: int  # of distinct runs
    multipliers: dict[str, Multiplier] = field(default_factory=dict)  # with a ladder or `worth`
    predictions: dict[str, CheckedPrediction] = field(default_factory=dict)


def simulate(
    sweep: str | os.PathLike[str] | Mapping[str, Any], loss: Callable[[SimulatedRun], float | None]
) -> Simulation:
    """Run a sweep's protocol with `loss(run)` in the place of training. None or NaN is a divergence.

    `sweep` is a sweep file's path or name, or its content. Where it has a `metric`, `loss` gives that metric.
    No data is read, and nothing is written.
    """
    plan = _plan_of(sweep)
    record = plan.record.model_copy()
    outcomes = dict[object, Outcome]()
    predictions = list[Prediction]()

    def make_predictions(phase: str) -> None:
        record.screening = protocol.screening
        predictions.extend(predict(record, phase, protocol.values))

    protocol = Protocol(record, before_predicted=make_predictions)
    is_loss = protocol.metric.name in LOSSES
    sign = -1 if protocol.metric.higher_is_better else 1

    def outcome_of(trial: Trial) -> Outcome:
        identity = plan.identities[trial.cell], trial.seed, trial.setting
        if identity not in outcomes:
            value = loss(plan.run(trial))
            if value is None or not math.isfinite(value):
                outcomes[identity] = Outcome(None, 1.0 if protocol.metric.name == "diverged" else None)
            else:
                outcomes[identity] = Outcome(float(value if is_loss else sign * value), float(value))
        return outcomes[identity]

    def results_of(current: Round) -> Results:
        return {trial: outcome_of(trial) for trial in current.trials}

    follow(protocol, results_of)
    comparisons = dict[str, Comparison]()
    interactions = dict[str, Comparison]()
    for phase, ledger in protocol.ledgers.items():
        for contrast in contrasts_of(record, phase=phase):
            standing = ledger.standings.get(contrast)
            result = standing.result if standing else screened_out(protocol.screening, contrast.name)
            (interactions if contrast.kind == "interaction" else comparisons)[contrast.label] = result
    record.screening = protocol.screening
    worth = _multipliers(record, protocol) if is_loss and has_curve(record) else {}
    held = {
        labelled(prediction.arm, prediction.rung): prediction
        for prediction in checked(record, predictions, protocol.values)
    }
    return Simulation(comparisons, interactions, len(outcomes), worth, held)


def _multipliers(record: SweepRecord, protocol: Protocol) -> dict[str, Multiplier]:
    """A simulation has no steps to time, so it gives none in seconds."""
    trained, values = {}, protocol.values
    standings = {
        (contrast.rung, contrast.name): standing
        for ledger in protocol.ledgers.values()
        for contrast, standing in ledger.standings.items()
    }
    for arm in [*record.arms, *record.budgets]:
        trained[arm.cell] = Trained(arm.flops, 1, values[arm.cell])
        if judged := standings.get(arm.cell):
            trained[arm.cell] = replace(
                trained[arm.cell], verdict=judged.result.verdict, tuning_error=judged.tuning_error
            )
    return {multiplier.label: multiplier for multiplier in multipliers(record, trained)[0]}


class _Plan:
    def __init__(self, path: Path, file: SweepFile) -> None:
        if file.stress:
            raise UsageError("simulate follows tuning and confirming, and stress: has neither.")
        if file.budget and file.budget.seconds:
            raise UsageError("simulate takes no time, so its budget should be a number of runs.")
        study = Study(_PlannerWithoutData(Composer.bundled()), path, file, [])
        self.record: SweepRecord = study.record("")
        self.identities, self._arms, self._leaves = {}, {}, {}
        for planned in [*study.arms, *study.budgets]:
            cell = planned.arm.rung, planned.arm.name
            self.identities[cell] = study.planner.job(planned.at(0, ())).hash
            self._arms[cell] = planned.arm
            self._leaves[cell] = dict(flatten(planned.job.spec.dump()))

    def run(self, trial: Trial) -> SimulatedRun:
        arm = self._arms[trial.cell]
        leaves = self._leaves[trial.cell] | dict(trial.setting, seed=trial.seed)
        return SimulatedRun(
            arm.name, leaves[RATE], trial.seed, arm.ladder_rung, arm.condition, Config(leaves), arm.flops
        )


_plans: dict[str, _Plan] = {}
_MOST_PLANS = 256


def _plan_of(sweep: str | os.PathLike[str] | Mapping[str, Any]) -> _Plan:
    """Planning takes far longer than a simulation, so it is done once for each content."""
    if isinstance(sweep, Mapping):
        path, file = Path("sweep"), from_values(sweep)
    else:
        file = read(path := find(os.fspath(sweep)), [])
    key = f"{path.absolute()} {file!r}"
    if key not in _plans:
        if len(_plans) >= _MOST_PLANS:
            del _plans[next(iter(_plans))]
        load_plugins(path, file)
        _plans[key] = _Plan(path, file)
    return _plans[key]


class _PlannerWithoutData(Planner):
    """A planner whose corpora are known by their settings, and hold nothing."""

    def corpus(self, spec: RunSpec) -> Corpus:
        if isinstance(spec.data, Task):
            return super().corpus(spec)
        source = digest({key: value for key, value in spec.data.dump().items() if key != "cache_dir"})
        return _empty_corpus(source, digest(spec.tokenizer.dump()), self.architecture(spec).vocab_size)


@functools.lru_cache(maxsize=16)
def _empty_corpus(source: str, tokenizer: str, vocab_size: int) -> Corpus:
    plenty = 2**22
    return Corpus(
        label="simulated data",
        codec=ByteCodec(),
        vocab_size=vocab_size,
        train=Tokens([Shard(Path(os.devnull), np.dtype("uint8"), 0, 2**50)], vocab_size),
        val=np.broadcast_to(0, plenty),
        scored=np.broadcast_to(True, 1),
        val_bytes=plenty,
        val_hash=source,
        tokenizer_hash=tokenizer,
        hash=digest(source, tokenizer),
        documents=None,
        bytes=None,
        tokens=0,
    )
