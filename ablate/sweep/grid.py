"""A plain multirun: every combination of the values on the command line.

Its arms, seeds and rates are inferred from what varies.
"""

import itertools
from collections.abc import Sequence

from hydra.plugins.launcher import Launcher

from ablate.analysis.wording import listed
from ablate.config.planner import Planner, label_of
from ablate.errors import UsageError
from ablate.records.files import slug
from ablate.records.sweep import Arm, Stage, SweepRecord
from ablate.spec import digest, key_of
from ablate.sweep.driver import Driver, Wanted
from ablate.sweep.launch import distinct
from ablate.train.job import BOOKKEEPING, within

_RATE = "optimizer.lr"


def run_grid(planner: Planner, launcher: Launcher, grid: list[list[str]]) -> None:
    """`grid` holds each key's overrides."""
    varying = [key_of(values[0]) for values in grid if len(values) > 1]
    if idle := [key for key in varying if within(key, BOOKKEEPING)]:
        raise UsageError(f"{idle[0]} is no part of a run's identity, so sweeping it would repeat one run.")
    factors = [key for key in varying if key not in ("seed", _RATE)]
    first = [values[0] for values in grid]
    base = planner.spec(first)
    asked = sorted(values for values in grid if not within(key_of(values[0]), BOOKKEEPING))
    record = SweepRecord(
        name=base.wandb.group or f"{slug(' '.join(varying) or 'multirun', 48)}-{digest(asked)[:6]}",
        question=f"What does {listed(factors or varying)} change?" if varying else "How does this run do?",
        design="multirun",
        arms=[],
    )
    driver, arms, wanted = Driver(planner, launcher, record, base), dict[str, Arm](), []
    for overrides in itertools.product(*grid):
        own = _of(overrides, factors)
        name = label_of(own or [override for override in first if key_of(override) not in varying])
        arm = arms.setdefault(name, Arm(name=name, baseline=not arms, overrides=own, seeds=[]))
        # Choosing a rate and judging it on the same seed would flatter it, so the first seed only chooses.
        tunes = _RATE in varying and (not factors or _of(overrides, ["seed"]) == _of(first, ["seed"]))
        stage: Stage = "tune" if tunes else "confirm"
        wanted.append(driver.plan(overrides, label_of(_of(overrides, varying) or overrides), arm, stage))
    kept = set(map(id, distinct([it.job for it in wanted])))
    wanted = list({id(it.job): it for it in wanted if id(it.job) in kept}.values())
    record.arms = _filled(arms, wanted)
    driver.run(wanted)
    driver.conclude()


def _of(overrides: Sequence[str], keys: Sequence[str]) -> list[str]:
    return [override for override in overrides if key_of(override) in keys]


def _filled(arms: dict[str, Arm], wanted: Sequence[Wanted]) -> list[Arm]:
    for entry in (it.entry for it in wanted):
        arm = arms[entry.arm]
        if entry.stage == "confirm" and entry.seed not in arm.seeds:
            arm.seeds.append(entry.seed)
        if entry.stage == "tune":
            arm.grid = sorted({*arm.grid, entry.lr})
    return [arm for arm in arms.values() if arm.seeds or arm.grid]
