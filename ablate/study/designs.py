"""Each design of a sweep file, spelled out as named arms and the interactions between them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ablate.analysis.looks import LOOKS
from ablate.config.overrides import check_run_count
from ablate.errors import UsageError, suggest
from ablate.spec import key_of
from ablate.study.file import SweepFile


@dataclass(frozen=True)
class Layout:
    arms: dict[str, list[str]]  # the baseline first
    interactions: dict[str, dict[str, int]] = field(default_factory=dict)  # a weight for each arm involved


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
    baseline = next(iter(layout.arms)) if file.baseline is None else file.baseline
    if baseline not in layout.arms:
        raise UsageError(f"baseline: {baseline!r} is no arm. {suggest(baseline, layout.arms)}")
    return Layout({baseline: layout.arms[baseline]} | layout.arms, layout.interactions)


class Place(NamedTuple):
    """One of the places at which a design is repeated."""

    rung: str
    condition: str
    overrides: list[str]
    predicted: bool = False

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.rung, self.condition]))


def places(file: SweepFile) -> list[Place]:
    """Each rung of the ladder, under each condition."""
    ladder = _steps(file.ladder, "ladder")
    predicted = file.predict or {}
    if repeated := set(ladder) & set(predicted):
        raise UsageError(f"predict: {min(repeated)!r} is also a rung of the ladder. Give it another name.")
    return [
        Place(rung, condition, [*of_condition, *of_rung], rung in predicted)
        for condition, of_condition in _steps(file.across, "across").items()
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
    """Each factor's first level is its baseline. Every cell that moves several factors has an interaction."""
    check_run_count(math.prod(1 + 2 * (len(levels) - 1) for levels in factors))  # the terms of all interactions
    firsts = [levels[0] for levels in factors]
    arms = {}
    interactions = {}
    for cell in itertools.product(*factors):
        arms[" ".join(cell)] = list(cell)
        moved = [level for level in cell if level not in firsts]
        if len(moved) > 1:
            corners = itertools.product(*(dict.fromkeys(pair) for pair in zip(cell, firsts, strict=True)))
            weights = {" ".join(corner): (-1) ** len(set(moved) - set(corner)) for corner in corners}
            interactions[" and ".join(moved)] = weights
    return Layout(arms, interactions)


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
