"""The protocol, as a pure function from the results so far to the next runs.

Each arm's learning rate is tuned on one seed, and then confirmed on fresh ones. Nothing here reads a file or
trains, so the same results lead to the same runs wherever and whenever a sweep goes on.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ablate.analysis.tuning import Tuning, tune
from ablate.records.run import RunRecord
from ablate.records.sweep_folder import Arm, Stage, SweepRecord

TUNING_SEED = 1_000_000


@dataclass(frozen=True)
class Trial:
    """One run that the protocol wants."""

    rung: str
    arm: str
    stage: Stage
    seed: int
    lr: float | None  # None: as the arm is configured


@dataclass(frozen=True)
class Round:
    title: str
    trials: list[Trial]


Results = Mapping[Trial, RunRecord | None]  # of every trial so far; None where it has no record


def next_round(sweep: SweepRecord, results: Results) -> Round | None:
    """The first round that has not been tried, or None at the end."""
    for make_round in (_stress,) if sweep.metric == "sensitivity" else (_tuning, _extension, _confirmation):
        wanted = make_round(sweep, results)
        if untried := [trial for trial in wanted.trials if trial not in results]:
            return Round(wanted.title, untried)
    return None


def _rate_by_rate(sweep: SweepRecord) -> list[tuple[Arm, float]]:
    """In this order, runs that start together compile different graphs, and none waits for another's."""
    return sorted(((arm, lr) for arm in sweep.arms for lr in arm.grid), key=lambda pair: pair[1])


def _stress(sweep: SweepRecord, results: Results) -> Round:
    trials = [
        Trial(arm.rung, arm.name, "stress", arm.seeds[index], lr)
        for index in range(sweep.seed_count)
        for arm, lr in _rate_by_rate(sweep)
    ]
    return Round("Training at every rate.", trials)


def _tuning(sweep: SweepRecord, results: Results) -> Round:
    return Round("Tuning.", [Trial(arm.rung, arm.name, "tune", TUNING_SEED, lr) for arm, lr in _rate_by_rate(sweep)])


def _extension(sweep: SweepRecord, results: Results) -> Round:
    trials = []
    for arm, tuning in _tunings(sweep, results):
        may_extend = tuning and len(tuning.points) < len(arm.grid) + (sweep.tune_extensions or 0)
        if tuning and may_extend and (lr := tuning.next_rate()):
            trials.append(Trial(arm.rung, arm.name, "tune", TUNING_SEED, lr))
    return Round("Extending the grid where the best rate is on its edge.", trials)


def _confirmation(sweep: SweepRecord, results: Results) -> Round:
    chosen: list[tuple[Arm, float | None]] = []
    for arm, tuning in _tunings(sweep, results):
        if tuning is None:
            chosen.append((arm, None))
        elif tuning.complete and tuning.best:
            chosen.append((arm, tuning.best))
    # Seed by seed, so that the arms share whatever else the machine is doing.
    trials = [
        Trial(arm.rung, arm.name, "confirm", arm.seeds[index], lr)
        for index in range(sweep.seed_count)
        for arm, lr in chosen
    ]
    rates = "".join(f"; {arm.label} at {lr:g}" for arm, lr in chosen if lr)
    return Round(f"Confirming{rates}.", trials)


def _tunings(sweep: SweepRecord, results: Results) -> list[tuple[Arm, Tuning | None]]:
    by_arm: dict[tuple[str, str], dict[float, list[RunRecord | None]]] = {}
    for trial, record in results.items():
        if trial.stage == "tune" and trial.lr:
            by_arm.setdefault((trial.rung, trial.arm), {})[trial.lr] = [record]
    return [(arm, tune(by_arm[arm.rung, arm.name], arm.grid, "val_loss") if arm.grid else None) for arm in sweep.arms]
