"""Each design of a sweep file, spelled out as named arms and the interactions between them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ablate.config.overrides import check_run_count
from ablate.errors import UsageError, suggest
from ablate.method.stats.looks import LOOKS
from ablate.spec import key_of
from ablate.store.report import LeftOut
from ablate.study.file import SweepFile


@dataclass(frozen=True)
class Layout:
    arms: dict[str, list[str]]  # the baseline first
    interactions: dict[str, dict[str, int]] = field(default_factory=dict)  # a weight for each arm involved
    factors: dict[str, dict[str, str]] = field(default_factory=dict)  # in a factorial, each arm's levels
    left_out: list[LeftOut] = field(default_factory=list)

    @property
    def baseline(self) -> list[str]:
        return next(iter(self.arms.values()))


def lay_out(file: SweepFile, changes_base: Callable[[str], bool], first_seed: int) -> Layout:
    if file.arms is not None:
        layout = Layout({name: list(overrides) for name, overrides in file.arms.items()})
    elif file.one_factor is not None:
        # A list of a group's options naturally includes the baseline's own, which is no second arm.
        changes = filter(changes_base, itertools.chain(*_factors(file.one_factor, "one_factor")))
        layout = Layout({"baseline": []} | {change: [change] for change in changes})
    elif file.factorial is not None:
        layout = _factorial(_factors(file.factorial, "factorial"))
    elif file.leave_one_out is not None:
        layout = _leave_one_out(file.leave_one_out)
    else:
        copies = range(1, (file.noise_floor or 0) + 1)
        stride = LOOKS[-1] if file.seeds == "auto" else file.seeds  # so that a larger max_seeds changes no seed
        layout = Layout({"baseline": []} | {f"copy {n}": [f"seed={first_seed + n * stride}"] for n in copies})
    if len(layout.arms) < 2:
        raise UsageError(f"{file.design}: there is nothing to compare. A sweep needs at least two arms.")
    return with_baseline(layout, file)


def with_baseline(layout: Layout, file: SweepFile) -> Layout:
    """With the arm that the file names as its baseline first."""
    baseline = next(iter(layout.arms)) if file.baseline is None else file.baseline
    if baseline not in layout.arms:
        raise UsageError(f"baseline: {baseline!r} is no arm. {suggest(baseline, layout.arms)}")
    return replace(layout, arms={baseline: layout.arms[baseline]} | layout.arms)


class Place(NamedTuple):
    """One of the places at which a design is repeated."""

    rung: str
    condition: str
    overrides: list[str]
    predicted: bool = False

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.rung, self.condition]))

    @property
    def key(self) -> str:
        """Where the file has it."""
        if self.predicted:
            return f"predict.{self.name}"
        return f"{'ladder' if self.rung else 'across'}.{self.name}"


def places(file: SweepFile) -> list[Place]:
    """Each rung of the ladder, under each condition."""
    ladder = _steps(file.ladder, "ladder")
    predicted = file.predict or {}
    if repeated := set(ladder) & set(predicted):
        raise UsageError(f"predict: {min(repeated)!r} is also a rung of the ladder. Give it another name.")
    conditions = _steps(file.across, "across")
    check_run_count(len(conditions) * (len(ladder) + len(predicted)))
    return [
        Place(rung, condition, [*of_condition, *of_rung], rung in predicted)
        for condition, of_condition in conditions.items()
        for rung, of_rung in {**ladder, **predicted}.items()
    ]


def _steps(written: Mapping[str, Sequence[str]] | None, where: str) -> dict[str, list[str]]:
    """`{key: [values]}`, or `{name: [overrides], ...}` where a step takes several."""
    if written is None:
        return {"": []}
    if all("=" in item for items in written.values() for item in items):
        return {name: list(overrides) for name, overrides in written.items()}
    if len(written) > 1:
        raise UsageError(f"{where}: takes one key with its values, or names that each list overrides.")
    return {override: [override] for override in _factors(written, where)[0]}


def _factors(levels: Mapping[str, Sequence[str]], where: str) -> list[list[str]]:
    for key, values in levels.items():
        if len(set(values)) < len(values):
            raise UsageError(f"{where}.{key}: a value is repeated.")
    return [[f"{key}={value}" for value in values] for key, values in levels.items()]


def _factorial(factors: list[list[str]]) -> Layout:
    as_written = {level: level for levels in factors for level in levels}
    interactions = interactions_of(factors, None, as_written)
    cells = {" ".join(cell): list(cell) for cell in itertools.product(*factors)}
    levels = {
        name: {key: value for key, _, value in (line.partition("=") for line in cell)} for name, cell in cells.items()
    }
    return Layout(cells, interactions, levels)


def interactions_of(
    factors: Sequence[Sequence[str]], arm_at: Mapping[tuple[str, ...], str] | None, names: Mapping[str, str]
) -> dict[str, dict[str, int]]:
    """Each factor's first level is its baseline. A cell that moves several factors has an interaction.

    `arm_at` names the cells that exist, and None says that all do. An interaction needs a different arm at each corner.
    """
    check_run_count(math.prod(1 + 2 * (len(levels) - 1) for levels in factors))  # the terms of all interactions
    firsts = [levels[0] for levels in factors]
    interactions = {}
    for cell in itertools.product(*factors):
        moved = [level for level in cell if level not in firsts]
        weights = {}
        for corner in itertools.product(*(dict.fromkeys(pair) for pair in zip(cell, firsts, strict=True))):
            if arm := " ".join(corner) if arm_at is None else arm_at.get(corner):
                weights[arm] = (-1) ** len(set(moved) - set(corner))
        if len(moved) > 1 and len(weights) == 2 ** len(moved):
            interactions[" and ".join(names[level] for level in moved)] = weights
    return interactions


def _leave_one_out(changes: Mapping[str, Sequence[str]]) -> Layout:
    owners: dict[str, str] = {}
    for name, overrides in changes.items():
        for key in (key_of(override) for override in overrides if not override.startswith("+")):
            if owners.setdefault(key, name) != name:
                hint = " To add to the list, write +stability=[NAME]." if key == "stability" else ""
                raise UsageError(f"leave_one_out: {owners[key]} and {name} both set {key}.{hint}")

    def without(left_out: str | None) -> list[str]:
        return [override for name, overrides in changes.items() if name != left_out for override in overrides]

    return Layout({"recipe": without(None)} | {f"without {name}": without(name) for name in changes})
