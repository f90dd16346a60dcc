"""`ablate sweep KEY=A,B,C`: a sweep with no file. One list gives the arms, and several a factorial."""

from collections.abc import Sequence
from typing import Any

from ablate.config.planner import Planner
from ablate.errors import UsageError
from ablate.spec import key_of
from ablate.store.configs import RATE
from ablate.study.designs import Layout, interactions_of, with_baseline
from ablate.study.file import from_values
from ablate.study.grid import Axis, Grid, question_about, value_of
from ablate.study.plan import Study


def study_of_lists(planner: Planner, axes: Sequence[Axis], settings: Sequence[str]) -> Study:
    """`settings` are the keys that a file would have. Seeds are added until each arm has its verdict."""
    given = {key_of(line): line for line in settings}
    values: dict[str, Any] = {}
    axes = _without_list_of_seeds(axes, values, given)
    axes = _without_rates_to_try(axes, values, given)
    if all(len(axis) == 1 for axis in axes):
        raise UsageError("A sweep takes a file, or values to compare: ablate sweep norm_placement=pre,post")

    # The study may need more of a dataset than any one cell does, so it alone downloads.
    grid = Grid(Planner(planner.composer, downloads=False) if planner.downloads else planner, axes)
    if len(grid.cells) < 2:
        reasons = "".join(f"\n{cell.name}: {cell.reason}" for cell in grid.left_out)
        raise UsageError(f"There is nothing to compare, since these values make only one arm.{reasons}")
    shared = [line for line in grid.fixed if all(line in cell.overrides for cell in grid.cells)]
    layout = Layout(
        arms={cell.name: [line for line in cell.overrides if line not in shared] for cell in grid.cells},
        interactions=interactions_of(
            grid.factors, {at: cell.name for at, cell in grid.cell_at.items()}, grid.short_names
        ),
        factors={cell.name: {key_of(level): value_of(level) for level in cell.levels} for cell in grid.cells},
        left_out=grid.left_out,
    )
    if len(grid.factors) > 1:
        values["factorial"] = {key_of(levels[0]): list(map(value_of, levels)) for levels in grid.factors}
    else:
        values["arms"] = layout.arms
    file = from_values(values | {"question": question_about(grid.keys)}, settings)
    study = Study(planner, "The sweep", "_".join(grid.keys), file, shared, with_baseline(layout, file))
    study.notices += grid.notices
    return study


def _list_of(key: str, axes: Sequence[Axis]) -> Axis | None:
    return next((axis for axis in axes if len(axis) > 1 and key_of(axis[0]) == key), None)


def _without_list_of_seeds(axes: Sequence[Axis], values: dict[str, Any], given: dict[str, str]) -> Sequence[Axis]:
    """seed=0,1,2 is three seeds, as it is in a multirun."""
    if (listed := _list_of("seed", axes)) is None:
        return axes
    seeds = list(map(value_of, listed))
    is_in_a_row = seeds[0].isdecimal() and seeds == [str(int(seeds[0]) + place) for place in range(len(seeds))]
    if "seeds" in given or not is_in_a_row:
        raise UsageError(
            "A sweep's seeds are in a row. Give the first as seed=N, and how many as seeds=N or seeds=auto."
        )
    values["seeds"] = len(seeds)
    return [axis[:1] if axis is listed else axis for axis in axes]


def _without_rates_to_try(axes: Sequence[Axis], values: dict[str, Any], given: dict[str, str]) -> Sequence[Axis]:
    """Beside other lists, learning rates are each arm's first grid. By themselves, or untuned, they are compared."""
    if (listed := _list_of(RATE, axes)) is None or given.get("tune") == "tune=none":
        return axes
    if "tune" in given:
        raise UsageError(f"{given['tune']} and the list of {RATE} both say what to try. Leave one out.")
    others = [axis for axis in axes if axis is not listed]
    if all(len(axis) == 1 for axis in others):
        values["tune"] = "none"
        return axes
    values["tune"] = {RATE: list(map(value_of, listed))}
    return others
