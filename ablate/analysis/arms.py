"""A sweep's runs, gathered by arm."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ablate.analysis.fits import RATE, Fit, Observation, Setting, at_rate
from ablate.analysis.metrics import METRICS
from ablate.analysis.rate_fit import RateFit
from ablate.analysis.surface_fit import Space, SurfaceFit
from ablate.analysis.transfer import CarriedFit, carry_to
from ablate.analysis.tuning import Tuning, tune
from ablate.records.run import RunRecord
from ablate.records.store import Found
from ablate.records.sweep_folder import Arm, Entry, SweepRecord

Runs = list[tuple[Entry, Found | None]]


class Carried(NamedTuple):
    arm: Arm
    entries: Runs
    drift: float


@dataclass(frozen=True)
class ArmRuns:
    arm: Arm
    tuning: Tuning | None
    confirming: list[Found | None]  # one for each of the arm's seeds, at its chosen rate
    at_chosen_rate: list[Found]  # the runs to describe it by: those, or else its tuning runs
    lr: float | None
    sensitivities: list[float | None] | None = None  # under stress, one for each seed
    entries: Runs = field(default_factory=list)  # all of the arm's
    carried: "Carried | None" = None  # where it took its rate from another arm

    def fit(self, refinements: int) -> Fit | None:
        if self.carried is None:
            return fit_of(self.arm, self.entries, refinements)
        fit = fit_of(self.carried.arm, self.carried.entries, refinements)
        return fit and CarriedFit(fit, self.carried.drift)

    @property
    def records(self) -> list[RunRecord]:
        return [record for _, record in self.at_chosen_rate]

    @property
    def complete(self) -> bool:
        return all(run and run[1].done for run in self.confirming)

    def values(self, metric: str) -> list[float | None]:
        if metric == "sensitivity":
            return self.sensitivities or [None] * len(self.confirming)
        return [METRICS[metric].of(run[1]) if run else None for run in self.confirming]


def choose_metric(runs: Runs, asked: str | None = None) -> str:
    """The unit for losses. Loss per token means nothing across tokenizers."""
    tokenizers = {found[1].tokenizer_hash for _, found in runs if found}
    have_bytes = all(found[1].val_tokens_per_byte for _, found in runs if found)
    return "val_bits_per_byte" if (len(tokenizers) > 1 or asked == "val_bits_per_byte") and have_bytes else "val_loss"


def gather(sweep: SweepRecord, runs: Runs, metric: str) -> list[ArmRuns]:
    """The sweep's arms, and then its `budgets`."""
    by_arm: dict[tuple[str, str], Runs] = defaultdict(list)
    for entry, found in runs:
        by_arm[entry.rung, entry.arm].append((entry, found))
    if not sweep.has_searches:
        return [_of_arm(arm, by_arm[arm.cell], metric) for arm in sweep.arms]
    arms = {arm.cell: arm for arm in [*sweep.arms, *sweep.budgets]}
    gathered = []
    for cell, arm in arms.items():
        searched = _of_searched_arm(sweep, arm, by_arm[cell], metric)
        if carry := carry_to(cell, arms, lambda other: fit_of(arms[other], by_arm[other], refinements=0)):
            carried = Carried(arms[carry.source], by_arm[carry.source], carry.drift)
            searched = replace(searched, tuning=None, carried=carried)
        gathered.append(searched)
    return gathered


def fit_of(arm: Arm, runs: Runs, refinements: int) -> Fit | None:
    """The fit to an arm's tuning runs, up to this many refinements. None if it has none, or lacks a result."""
    tried = [(entry, found) for entry, found in runs if entry.stage == "tune"]
    seeds = list(dict.fromkeys(entry.seed for entry, _ in tried))[: 1 + refinements]
    observations = []
    for entry, found in tried:
        if entry.seed in seeds:
            if not (found and found[1].done):
                return None
            observations.append(Observation(entry.seed, setting_of(entry), found[1].val_loss))
    if not observations:
        return None
    return SurfaceFit(Space(arm.search.keys), observations) if arm.search and arm.search.keys else RateFit(observations)


def setting_of(entry: Entry) -> Setting:
    return tuple(entry.setting.items()) or at_rate(entry.lr)


def _of_searched_arm(sweep: SweepRecord, arm: Arm, runs: Runs, metric: str) -> ArmRuns:
    """The arm's seeds may be at several settings, since the tuning is refined as they are added."""
    confirmed = {entry.seed: (entry, found) for entry, found in runs if entry.stage in ("confirm", "worth")}
    is_open_ended = sweep.sequential or arm.name in sweep.screened_out
    seeds = [seed for seed in arm.seeds if seed in confirmed or not is_open_ended]
    confirming = [confirmed[seed][1] if seed in confirmed else None for seed in seeds]
    tuning = _searched(arm, runs, metric) if arm.search else None
    lr = next((entry.lr for entry, _ in reversed(confirmed.values())), tuning.best if tuning else None)
    finished = [found for _, found in runs if found and found[1].status == "finished"]
    shown = [run for run in confirming if run] or sorted(finished, key=lambda run: run[1].objective)[:1]
    return ArmRuns(arm, tuning, confirming, shown, lr, entries=runs)


def _searched(arm: Arm, runs: Runs, metric: str) -> Tuning:
    assert arm.search is not None
    tried = [(entry, found) for entry, found in runs if entry.stage == "tune"]
    on_grid = {entry.lr: [found and found[1]] for entry, found in tried if entry.seed == tried[0][0].seed}
    tuning = tune({} if arm.search.keys else on_grid, arm.grid if arm.search.has_own_grid else [], metric)
    tuning.runs = sum(bool(found and found[1].done) for _, found in tried)
    fit = fit_of(arm, runs, refinements=len(tried))
    tuning.complete, tuning.finer_grid_gain = fit is not None, None
    if fit and fit.best:
        tuning.setting, tuning.edge = dict(fit.best), fit.edge
        tuning.best = tuning.setting.get(RATE, tried[0][0].lr)
    if isinstance(fit, RateFit) and fit.best and not fit.edge:
        unit = next(found[1] for _, found in tried if found).unit_of(metric)
        rates = [float(f"{lr:.4g}") for lr in np.geomspace(*fit.fitted_range, 25)]
        tuning.fitted = [(lr, round(loss * unit, 5)) for lr, loss in zip(rates, fit.curve(rates), strict=True)]
    return tuning


def _of_arm(arm: Arm, runs: Runs, metric: str) -> ArmRuns:
    by_rate: dict[float, list[RunRecord | None]] = defaultdict(list)
    for entry, found in runs:
        if entry.stage != "confirm":
            by_rate[entry.lr].append(found[1] if found else None)
    tuning = tune(by_rate, arm.grid, metric) if by_rate else None
    lr = tuning.best if tuning else next((entry.lr for entry, _ in runs), None)
    chosen = [(entry, found) for entry, found in runs if entry.lr == lr]
    by_seed = {entry.seed: found for entry, found in chosen if entry.stage != "tune"}
    confirming = [by_seed.get(seed) for seed in arm.seeds]
    shown = [run for run in confirming if run] or [found for _, found in chosen if found]
    if not (tuning and tuning.complete and any(entry.stage == "stress" for entry, _ in runs)):
        return ArmRuns(arm, tuning, confirming, shown, lr, entries=runs)
    of_seeds = [{entry.lr: [found and found[1]] for entry, found in runs if entry.seed == seed} for seed in arm.seeds]
    sensitivities = [tune(of_seed, arm.grid, metric).sensitivity for of_seed in of_seeds]
    known = [value for value in sensitivities if value is not None]
    mean = statistics.mean(known) if len(known) == len(sensitivities) else None
    # The grid is the same for all arms by design, so a best rate on its edge withholds nothing.
    tuning = tuning.model_copy(update={"edge": None, "sensitivity": mean})
    return ArmRuns(arm, tuning, confirming, shown, lr, sensitivities)
