"""The cells of the lists on a command line: one for each combination that can be built, and that differs."""

import itertools
import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass

from ablate.config.planner import Planner
from ablate.errors import DownloadFailed, UsageError
from ablate.jobs.job import Job
from ablate.jobs.run_spec import label_of
from ablate.report.text.words import listed
from ablate.spec import key_of, within
from ablate.store.configs import BOOKKEEPING
from ablate.store.report import LeftOut
from ablate.terminal import warn_once

Axis = Sequence[str]  # the values of one override, as overrides of their own


@dataclass(frozen=True)
class GridCell:
    name: str
    levels: list[str]  # the values of the lists that apply to it
    overrides: list[str]  # all that apply to it, as they were ordered
    job: Job


class Grid:
    """A field applies to the cells that have it, so that `position=rope,alibi position.theta=1e4,5e5` has three."""

    def __init__(self, planner: Planner, axes: Sequence[Axis], unnamed: str = "default") -> None:
        """`unnamed` is the name of a cell to which no list applies."""
        self.factors = [list(axis) for axis in axes if len(axis) > 1]
        self.fixed = [axis[0] for axis in axes if len(axis) == 1]
        self.keys = [key_of(levels[0]) for levels in self.factors]
        if idle := [key for key in self.keys if within(key, BOOKKEEPING)]:
            raise UsageError(f"{idle[0]} is no part of a run's identity, so sweeping it would repeat one run.")
        self.short_names = _short_names(self.factors, planner.composer.groups())
        self.cells: list[GridCell] = []
        self.cell_at: dict[tuple[str, ...], GridCell] = {}  # by a level of each factor
        self.notices: list[str] = []
        self._planner = planner
        self._unnamed = unnamed
        self._by_hash: dict[str, GridCell] = {}
        self._reasons: dict[str, str] = {}  # why a cell cannot be built, by its name

        combinations = list(itertools.product(*axes))
        for combination in combinations:
            self._add(combination)
        if not self.cells:
            name, reason = next(iter(self._reasons.items()))
            raise UsageError(f"{reason}\n(in {name}; no other cell can be built either)" if self.factors else reason)
        if len({cell.job.spec.root for cell in self.cells}) > 1:
            raise UsageError("output_dir cannot vary within a sweep.")
        self._check_fields([axis[0] for axis in axes])

    @property
    def left_out(self) -> list[LeftOut]:
        return [LeftOut(name=name, reason=reason) for name, reason in self._reasons.items()]

    def _add(self, combination: Sequence[str]) -> None:
        all_levels = tuple(line for line in combination if line in self.short_names)
        levels = list(all_levels)
        try:
            overrides = self._planner.composer.without_absent_fields(combination)
            levels = [line for line in all_levels if line in overrides]
            job = self._planner.job(overrides)
        except DownloadFailed:
            raise
        except UsageError as error:
            self._reasons.setdefault(self._name(levels), str(error))
            return
        cell = self._by_hash.get(job.hash)
        if cell is None:
            self._planner.refuse_own_hydra_settings(overrides, self.fixed)
            cell = self._by_hash[job.hash] = GridCell(self._name(levels), levels, overrides, job)
            self.cells.append(cell)
        elif cell.levels != levels or all_levels in self.cell_at:
            warn_once([f"[{label_of(levels)}] is the same run as [{label_of(cell.levels)}], and is trained once."])
        self.cell_at[all_levels] = cell

    def _name(self, levels: Sequence[str]) -> str:
        return " ".join(self.short_names[level] for level in levels) or self._unnamed

    def _check_fields(self, lines: Sequence[str]) -> None:
        """One line of each override. A key that no cell has is a mistake, and one that only some have is mentioned."""
        users = Counter(key for cell in self.cells for key in set(map(key_of, cell.overrides)))
        for line in lines:
            key = key_of(line)
            if not users[key]:
                self._planner.job([*self.cells[0].overrides, line])  # which says what is wrong with it
            if users[key] < len(self.cells):
                self.notices.append(f"{key} applies to the {users[key]} of {len(self.cells)} arms that have it.")


def question_about(keys: Sequence[str]) -> str:
    return f"What {'does' if len(keys) == 1 else 'do'} {listed(keys)} change?"


def _short_names(factors: Sequence[Axis], groups: Container[str]) -> dict[str, str]:
    """An option is named by itself, and a value with the end of its key, wherever that leaves no doubt."""
    names = {}
    for level in itertools.chain(*factors):
        key, value = key_of(level), value_of(level)
        is_telling = key in groups and not (len(factors) > 1 and value in ("none", "[]"))
        names[level] = value if is_telling else f"{key.rpartition('.')[2]}={value}"
    uses = Counter(names.values())
    return {level: name if uses[name] == 1 else level.replace("'", "") for level, name in names.items()}


def value_of(level: str) -> str:
    """Without its quotes, and without the `.0` that Hydra gives to 1e4."""
    return plain_number(level.partition("=")[2]).replace("'", "")


def plain_number(value: str) -> str:
    return value.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", value) else value
