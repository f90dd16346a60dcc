"""A sweep's runs, gathered by arm."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from ablate.analysis.metrics import METRICS
from ablate.analysis.tuning import Tuning, tune
from ablate.records.run import RunRecord
from ablate.records.store import Found
from ablate.records.sweep_folder import Arm, Entry, SweepRecord

Runs = list[tuple[Entry, Found | None]]


@dataclass(frozen=True)
class ArmRuns:
    arm: Arm
    tuning: Tuning | None
    confirming: list[Found | None]  # one for each of the arm's seeds, at its chosen rate
    at_chosen_rate: list[Found]  # the runs to describe it by: those, or else its tuning runs
    lr: float | None
    sensitivities: list[float | None] | None = None  # under stress, one for each seed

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
    by_arm: dict[tuple[str, str], Runs] = defaultdict(list)
    for entry, found in runs:
        by_arm[entry.rung, entry.arm].append((entry, found))
    return [_of_arm(arm, by_arm[arm.rung, arm.name], metric) for arm in sweep.arms]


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
        return ArmRuns(arm, tuning, confirming, shown, lr)
    of_seeds = [{entry.lr: [found and found[1]] for entry, found in runs if entry.seed == seed} for seed in arm.seeds]
    sensitivities = [tune(of_seed, arm.grid, metric).sensitivity for of_seed in of_seeds]
    known = [value for value in sensitivities if value is not None]
    mean = statistics.mean(known) if len(known) == len(sensitivities) else None
    # The grid is the same for all arms by design, so a best rate on its edge withholds nothing.
    tuning = tuning.model_copy(update={"edge": None, "sensitivity": mean})
    return ArmRuns(arm, tuning, confirming, shown, lr, sensitivities)
