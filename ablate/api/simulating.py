"""A sweep file's real protocol, with a function in the place of training."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ablate.api.judging import Comparison, by_label
from ablate.backends.simulated import Result, Simulated
from ablate.config.composer import Composer
from ablate.config.planner import Planner
from ablate.data.corpus import Corpus
from ablate.data.stand_in import stand_in
from ablate.data.tasks import Task
from ablate.errors import UsageError
from ablate.jobs.run_spec import RunSpec
from ablate.method.findings import CheckedPrediction, Multiplier
from ablate.method.judge import judge
from ablate.method.plan import labelled
from ablate.method.trials import Trial
from ablate.report.text.reasons import explained
from ablate.spec import flatten
from ablate.store.configs import RATE
from ablate.study.file import SweepFile, find, from_values, load_plugins, read
from ablate.study.plan import Study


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
    text: int = 1  # above 1, the same run is scored again, on this many times as much text


@dataclass(frozen=True)
class Simulation:
    """With a ladder or `across`, an arm's name gives its pooled verdict, and "ARM at RUNG" the one at a rung."""

    comparisons: dict[str, Comparison]
    interactions: dict[str, Comparison]
    run_count: int  # of distinct runs
    multipliers: dict[str, Multiplier] = field(default_factory=dict)  # with a ladder or `worth`
    predictions: dict[str, CheckedPrediction] = field(default_factory=dict)


def simulate(
    sweep: str | os.PathLike[str] | Mapping[str, Any],
    loss: Callable[[SimulatedRun], Result],
    *,
    earlier_ideas: int = 0,
    earlier_seed_counts: Sequence[int] = (),
) -> Simulation:
    """Run a sweep's protocol with `loss(run)` in the place of training. None or NaN is a divergence.

    `sweep` is a sweep file's path or name, or its content. Where it has a `metric`, `loss` gives that metric.
    It may give the loss on each of several equally long documents. The last two arguments stand for the history
    of an output folder: no data is read, and nothing is written.
    """
    planned = _plan_of(sweep)
    plan = replace(planned.plan, earlier_ideas=earlier_ideas, earlier_seed_counts=sorted(earlier_seed_counts))
    outcomes = Simulated(plan, lambda trial: loss(planned.run(trial)), planned.identities, planned.initial_loss)
    findings = explained(judge(plan, outcomes))
    return Simulation(
        comparisons=by_label([*findings.comparisons, *findings.pooled]),
        interactions=by_label(findings.interactions),
        run_count=outcomes.run_count,
        multipliers={multiplier.label: multiplier for multiplier in findings.scale.multipliers},
        predictions={labelled(made.arm, made.rung): made for made in findings.scale.predictions},
    )


class _Plan:
    def __init__(self, path: Path, file: SweepFile) -> None:
        if file.budget and file.budget.seconds:
            raise UsageError("simulate takes no time, so its budget should be a number of runs.")
        study = Study(_PlannerWithoutData(Composer.bundled()), str(path), path.stem, file, [])
        self.plan = study.record("").plan
        self.initial_loss = math.log(study.arms[0].job.architecture.vocab_size)
        self.identities = {cell: (arm.job.idea, arm.job.spec.optimizer.lr) for cell, arm in study.by_cell.items()}
        self._arms = {cell: planned.arm for cell, planned in study.by_cell.items()}
        self._leaves = {cell: dict(flatten(planned.job.spec.dump())) for cell, planned in study.by_cell.items()}

    def run(self, trial: Trial) -> SimulatedRun:
        arm = self._arms[trial.cell]
        leaves = self._leaves[trial.cell] | dict(trial.setting, seed=trial.seed)
        config = Config(leaves)
        return SimulatedRun(
            arm.name, leaves[RATE], trial.seed, arm.ladder_rung, arm.condition, config, arm.flops, trial.text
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
        return stand_in(spec.data, spec.tokenizer, self.architecture(spec).vocab_size, tokens=2**50)
