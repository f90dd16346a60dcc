"""The protocol of release fcb79f9, under which its stored sweeps finish, and the stress design.

Each arm tries a grid of rates on one seed. It is then confirmed at the best of them, on a fixed number of seeds.
"""

import math

from ablate.analysis.fits import Setting, at_rate
from ablate.records.sweep_folder import Arm, SweepRecord
from ablate.study.trials import TUNING_SEED, Round, Rounds, Trial

Losses = dict[float, float | None]  # by rate: infinity after a divergence, and None with no result


def stress_round(sweep: SweepRecord) -> Round:
    trials = [
        Trial((arm.rung, arm.name), "stress", arm.seeds[index], at_rate(lr))
        for index in range(sweep.seed_count)
        for arm, lr in _rate_by_rate(sweep)
    ]
    return Round("Training at every learning rate.", trials)


def rounds(sweep: SweepRecord) -> Rounds[None]:
    losses: dict[tuple[str, str], Losses] = {(arm.rung, arm.name): {} for arm in sweep.arms}
    wanted = [((arm.rung, arm.name), lr) for arm, lr in _rate_by_rate(sweep)]
    for extension in range((sweep.tune_extensions or 0) + 1):
        trials = [Trial(cell, "tune", TUNING_SEED, at_rate(lr)) for cell, lr in wanted]
        results = yield Round(
            "Extending the grid where the best learning rate is on its edge." if extension else "Tuning.", trials
        )
        for (cell, lr), trial in zip(wanted, trials, strict=True):
            outcome = results[trial]
            losses[cell][lr] = None
            if outcome is not None:
                losses[cell][lr] = math.inf if outcome.loss is None else outcome.loss
        wanted = [(cell, further) for cell, by_rate in losses.items() if (further := _past_the_edge(by_rate))]

    settings: dict[str, Setting] = {}
    for arm in sweep.arms:
        by_rate = losses[arm.rung, arm.name]
        if not by_rate:
            settings[arm.label] = ()
        elif (best := _best(by_rate)) and by_rate[best] != math.inf:
            settings[arm.label] = at_rate(best)
    trials = [
        Trial((arm.rung, arm.name), "confirm", arm.seeds[index], settings[arm.label])
        for index in range(sweep.seed_count)
        for arm in sweep.arms
        if arm.label in settings
    ]
    yield Round("Confirming.", trials)


def _rate_by_rate(sweep: SweepRecord) -> list[tuple[Arm, float]]:
    """In this order, runs that start together compile different graphs, and none waits for another's."""
    return sorted(((arm, lr) for arm in sweep.arms for lr in arm.grid), key=lambda pair: pair[1])


def _best(losses: Losses) -> float | None:
    """The rate with the lowest loss, once all have a result. Where all diverged it is the lowest rate."""
    known = {lr: loss for lr, loss in sorted(losses.items()) if loss is not None}
    return min(known, key=known.__getitem__) if known and len(known) == len(losses) else None


def _past_the_edge(losses: Losses) -> float | None:
    """One step past the edge that holds the best rate, as long as the grid's own step there."""
    rates, best = sorted(losses), _best(losses)
    if best is None or best not in (rates[0], rates[-1]):
        return None
    neighbour = rates[1] if best == rates[0] else rates[-2]
    return float(f"{best * best / neighbour:.4g}")
