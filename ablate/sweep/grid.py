"""A plain multirun: every combination of the values on the command line."""

import itertools

from hydra.plugins.launcher import Launcher

from ablate.config.planner import Planner, label_of
from ablate.errors import UsageError
from ablate.records.files import slug
from ablate.spec import digest, key_of
from ablate.sweep.driver import Driver
from ablate.train.job import BOOKKEEPING, within


def run_grid(planner: Planner, launcher: Launcher, grid: list[list[str]]) -> None:
    """`grid` holds each key's overrides."""
    varying = [key_of(values[0]) for values in grid if len(values) > 1]
    if idle := [key for key in varying if within(key, BOOKKEEPING)]:
        raise UsageError(f"{idle[0]} is no part of a run's identity, so sweeping it would repeat one run.")
    driver = Driver(planner, launcher, _name(planner, grid, varying))
    jobs = []
    for overrides in itertools.product(*grid):
        own = [override for override in overrides if key_of(override) in varying]
        arm = label_of([override for override in own if key_of(override) not in ("seed", "optimizer.lr")])
        jobs.append(driver.plan(overrides, label_of(own or overrides), arm))
    driver.run(jobs)
    driver.conclude()


def _name(planner: Planner, grid: list[list[str]], varying: list[str]) -> str:
    """wandb.group if it is given. Otherwise the same command gets the same name, and another gets another."""
    if group := planner.spec([values[0] for values in grid]).wandb.group:
        return group
    asked = sorted(values for values in grid if not within(key_of(values[0]), BOOKKEEPING))
    return f"{slug(' '.join(varying) or 'multirun', 48)}-{digest(asked)[:6]}"
