"""`ablate compare`: any runs against each other, with no plan made beforehand."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.analysis.metrics import METRICS
from ablate.analysis.verdict import Comparison, compare
from ablate.archive.inventory import Inventory, Kept, matching, runs_at
from ablate.errors import UsageError, suggest
from ablate.paths import user_path
from ablate.records.configs import BOOKKEEPING
from ablate.records.files import output_root
from ablate.records.run import RunFolder
from ablate.records.sweep_folder import SweepFolder, labelled
from ablate.spec import digest, show, within
from ablate.terminal import counted

MOST_GROUPS = 12
NOT_PLANNED = (
    "This comparison was not planned: nothing was matched or tuned for it, and the runs were chosen after their "
    "results were known. A sweep gives a verdict that holds."
)
_NO_DIFFERENCE = (*BOOKKEEPING, "seed")


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[Kept]  # one for each seed

    def results(self, metric: str) -> dict[int, float | None]:
        """The results by seed. None is a divergence."""
        return {run.record.seed: getattr(run.record, metric) for run in self.runs if run.record.done}


@dataclass(frozen=True)
class Compared:
    groups: list[Group]  # the first is the baseline
    metric: str
    differences: dict[str, list[str]]  # each key that differs, with its value in each group
    comparisons: list[Comparison]  # one for each group after the first
    notes: list[str]


def compare_runs(arguments: Sequence[str], output_dir: Path) -> Compared:
    groups = _Finder(output_dir).groups(arguments)
    if not 2 <= len(groups) <= MOST_GROUPS:
        found = "they are one config on several seeds" if len(groups) < 2 else f"these make {len(groups)}"
        raise UsageError(f"compare takes from 2 to {MOST_GROUPS} groups of runs, and {found}.")
    differences = _differences(groups)
    groups = _named(groups, differences)
    records = [run.record for group in groups for run in group.runs]
    is_per_byte = len({record.tokenizer_hash for record in records}) > 1 and all(
        record.val_tokens_per_byte for record in records
    )
    metric = "val_bits_per_byte" if is_per_byte else "val_loss"
    comparisons = [_judged(groups[0], group, metric, len(groups) - 1) for group in groups[1:]]
    return Compared(groups, metric, differences, comparisons, [*_notes(groups), NOT_PLANNED])


class _Finder:
    def __init__(self, output_dir: Path) -> None:
        self.output_dir = output_dir
        self._inventories: dict[Path, Inventory] = {}

    def groups(self, arguments: Sequence[str]) -> list[Group]:
        """Runs that are named one by one, as a shell names them for a pattern, are grouped by their configs."""
        groups: dict[object, Group] = {}
        for index, argument in enumerate(arguments):
            if RunFolder(path := user_path(argument)).exists():
                run = self._read(RunFolder(path))
                group = groups.setdefault(_apart_from_the_seed(run), Group("", []))
                if run.record.seed in [
                    member.record.seed for member in group.runs
                ]:  # as a stale run and its repeat are
                    group = groups.setdefault(index, Group("", []))
                group.runs.append(run)
            else:
                groups |= {(index, place): group for place, group in enumerate(self._several(argument))}
        return list(groups.values())

    def _several(self, argument: str) -> list[Group]:
        if SweepFolder(user_path(argument)).exists():
            return list(self._arms_of(SweepFolder(user_path(argument))).values())
        for place in (place for place, letter in enumerate(argument) if letter == ":"):
            if (sweep := SweepFolder(user_path(argument[:place]))).exists():
                arms, name = self._arms_of(sweep), argument[place + 1 :]
                if name not in arms:
                    raise UsageError(f"{sweep.path} has no arm {name!r} with runs. {suggest(name, arms)}")
                return [arms[name]]
        patterns = [str(user_path(pattern)) for pattern in argument.split(",")]
        folders = [RunFolder(Path(path)) for pattern in patterns for path in sorted(glob.glob(pattern))]  # noqa: PTH207
        runs = [self._read(folder) for folder in dict.fromkeys(folders) if folder.exists()]
        if not runs and "=" in argument:
            runs = [run for run in matching(runs_at(self.output_dir), argument.split()) if not _only_tunes(run)]
        if not runs:
            raise UsageError(f"{argument} names no run. Give a run, a pattern, SWEEP, SWEEP:ARM or KEY=VALUE.")
        alike: dict[str, list[Kept]] = {}
        for run in runs:
            alike.setdefault(_apart_from_the_seed(run), []).append(run)
        return [Group("", _latest_of_each_seed(members)) for members in alike.values()]

    def _arms_of(self, sweep: SweepFolder) -> dict[str, Group]:
        arms: dict[str, Group] = {}
        for entry, found in sweep.runs(sweep.record()):
            if found and entry.stage == "confirm":
                name = labelled(entry.arm, entry.rung)
                arms.setdefault(name, Group(name, [])).runs.append(self._read(found[0]))
        if not arms:
            raise UsageError(f"{sweep.path} has no confirmation runs yet.")
        return arms

    def _read(self, folder: RunFolder) -> Kept:
        if (root := output_root(folder.path, "runs")) not in self._inventories:
            self._inventories[root] = Inventory(root)
        return self._inventories[root].read(folder)


def _only_tunes(run: Kept) -> bool:
    return run.config.get("wandb.job_type") in ("tune", "screen") and run.record.seed >= 1_000_000


def _latest_of_each_seed(runs: Sequence[Kept]) -> list[Kept]:
    ranked = sorted(runs, key=lambda run: (run.record.done, not run.stale, run.date))
    return list({run.record.seed: run for run in ranked}.values())


def _settings(run: Kept) -> dict[str, Any]:
    """What decides its result, apart from the seed."""
    config = {key: value for key, value in run.config.items() if not within(key, _NO_DIFFERENCE)}
    config = {key: value for key, value in config.items() if not key.endswith(".kind")}
    plugins = " ".join(run.record.plugins)
    parent = run.record.parent
    return config | {
        "(plug-ins)": plugins or None,
        "(forked at)": parent and parent.step,
        "(data)": run.record.data_hash,
    }


def _apart_from_the_seed(run: Kept) -> str:
    return digest({key: show(value) for key, value in _settings(run).items()})


def _differences(groups: Sequence[Group]) -> dict[str, list[str]]:
    settings = [[_settings(run) for run in group.runs] for group in groups]
    found = {}
    for key in dict.fromkeys(key for of_group in settings for run in of_group for key in run):
        values = [{show(run[key]) for run in of_group if key in run} for of_group in settings]
        present = {value for of_group in values for value in of_group}
        # A key that only some releases or options have is no difference while it is switched off.
        is_off_where_present = len(present) == 1 and present <= {"null", "false", "0", "1", "1.0", "[]"}
        if any(of_group != values[0] for of_group in values) and not is_off_where_present:
            found[key] = [" or ".join(sorted(of_group)) for of_group in values]
    return found


def _named(groups: Sequence[Group], differences: dict[str, list[str]]) -> list[Group]:
    """After its arm or its first differences, behind a letter that tells it from any other of that name."""
    telling = [key for key, values in differences.items() if all(values)][:2]
    named = []
    for index, group in enumerate(groups):
        name = (
            group.name or " ".join(f"{key}={differences[key][index]}" for key in telling) or group.runs[0].record.label
        )
        named.append(Group(f"{chr(ord('A') + index)}: {name}", sorted(group.runs, key=lambda run: run.record.seed)))
    return named


def _judged(baseline: Group, group: Group, metric: str, comparisons: int) -> Comparison:
    records = [run.record for run in [*baseline.runs, *group.runs]]
    if len({record.val_hash for record in records}) > 1:
        return Comparison("withheld", reason="they were scored on different validation text")
    if metric == "val_loss" and len({record.tokenizer_hash for record in records}) > 1:
        return Comparison("withheld", reason="a loss per token means nothing across tokenizers")
    theirs, ours = baseline.results(metric), group.results(metric)
    if not (seeds := sorted(theirs.keys() & ours.keys())):
        return Comparison("withheld", reason="no seed has a result in both")
    if any(value is None for side in (theirs, ours) for seed, value in side.items() if seed not in seeds):
        return Comparison("unstable", seeds=len(seeds), reason="a run diverged on a seed that the other lacks")
    margin = METRICS[metric].margin * records[0].unit_of(metric)
    return compare([theirs[seed] for seed in seeds], [ours[seed] for seed in seeds], comparisons, margin)


def _notes(groups: Sequence[Group]) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    if waiting := sum(not run.record.done for run in runs):
        yield f"The verdicts leave out {counted(waiting, 'run')} with no result."
    if len({frozenset(run.record.seed for run in group.runs) for group in groups}) > 1:
        yield "The groups have different seeds. Each verdict uses those that it shares with the first group."
    if stale := sum(bool(run.stale) for run in runs):
        yield f"Today's code would not repeat {counted(stale, 'stale run')}."
    if len({run.record.precision for run in runs}) > 1:
        yield "The runs were trained in different precisions."
    for name, key in (("parameters", "params_non_embedding"), ("training tokens", "tokens")):
        sizes = [getattr(run.record, key) for run in runs]
        if max(sizes) > 1.02 * min(sizes):
            yield f"The runs differ in {name}, by up to {max(sizes) / min(sizes) - 1:.0%}."
