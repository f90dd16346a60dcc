"""How many ideas have been tried against one baseline, over all the sweeps of an output folder."""

from collections.abc import Iterable

from ablate.records.sweep_folder import Arm, SweepRecord


def ideas_tried(sweep: SweepRecord, others: Iterable[SweepRecord]) -> int:
    """An arm is one idea at all its rungs, seeds and learning rates. Each edit of a plug-in is another."""
    ours = _marks(sweep, [arm for arm in sweep.arms if arm.baseline])
    ideas: list[set[str]] = []
    for other in [sweep, *others]:
        rungs = {arm.rung for arm in other.arms if arm.baseline and ours & _marks(other, [arm])}
        rivals = [arm for arm in other.arms if not arm.baseline and arm.rung in rungs]
        for name in dict.fromkeys(arm.name for arm in rivals):
            marks = _marks(other, [arm for arm in rivals if arm.name == name])
            if marks and not marks & ours:  # a copy of the baseline is no idea
                same = [known for known in ideas if known & marks]
                ideas = [known for known in ideas if not known & marks] + [marks.union(*same)]
    return len(ideas)


def _marks(sweep: SweepRecord, arms: list[Arm]) -> set[str]:
    """What shows that an arm of another sweep is one of these. Sweeps of earlier releases have only their runs."""
    cells = {arm.cell for arm in arms}
    runs = {entry.hash for entry in sweep.runs if (entry.rung, entry.arm) in cells}
    return (runs | {mark for arm in arms for mark in (arm.idea, arm.hash)}) - {""}
