"""A plain multirun: every combination of the values on the command line.

Its arms, seeds and rates are inferred from what varies.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ablate.analysis.wording import listed
from ablate.config.planner import Planner
from ablate.errors import UsageError
from ablate.execute.executors import Executor, distinct
from ablate.jobs.run_spec import RunSpec, label_of
from ablate.records.configs import BOOKKEEPING
from ablate.records.files import slug
from ablate.records.sweep_folder import Arm, SweepRecord
from ablate.spec import digest, key_of, within
from ablate.study.driver import Concluded, Wanted, driving

_RATE = "optimizer.lr"


class Multirun:
    def __init__(self, planner: Planner, axes: Sequence[Sequence[str]], command: str) -> None:
        """Each axis holds the values of one override, as overrides of their own."""
        self.planner, self.axes = planner, axes
        self._varying = [key_of(axis[0]) for axis in axes if len(axis) > 1]
        if idle := [key for key in self._varying if within(key, BOOKKEEPING)]:
            raise UsageError(f"{idle[0]} is no part of a run's identity, so sweeping it would repeat one run.")
        self._factors = [key for key in self._varying if key not in ("seed", _RATE)]
        self._first = [axis[0] for axis in axes]
        self.base: RunSpec = planner.spec(self._first)
        self._arms: dict[str, Arm] = {}
        planned = [self._plan(overrides) for overrides in itertools.product(*axes)]
        kept = {job.hash: job for job in distinct([run.job for run in planned])}
        self.wanted = [run for run in planned if kept[run.job.hash] is run.job]
        alike = Counter(run.arm.name for run in self.wanted)
        self.wanted = [replace(run, job=replace(run.job, runs_alike=alike[run.arm.name])) for run in self.wanted]
        self.record = self._record(command)

    def run(self, executor: Executor) -> Concluded:
        with driving(executor, self.record, self.base, self.wanted, self.is_same_question) as driver:
            self.record.format = self.record.rule = driver.folder.record().rule  # a stored one keeps its rule
            driver.run(self.wanted)
            return driver.conclude()

    def is_same_question(self, stored: SweepRecord) -> bool:
        ours = {(run.job.hash, run.arm.name, run.stage) for run in self.wanted}
        has_same_arms = [arm.name for arm in stored.arms] == [arm.name for arm in self.record.arms]
        return has_same_arms and all((entry.hash, entry.arm, entry.stage) in ours for entry in stored.runs)

    def _plan(self, overrides: Sequence[str]) -> Wanted:
        of_factors = _of(overrides, self._factors)
        fixed = [axis[0] for axis in self.axes if len(axis) == 1]
        name = label_of(of_factors or fixed)
        label = label_of(_of(overrides, self._varying) or overrides)
        try:
            job = self.planner.job(overrides)
            if name not in self._arms:
                self.planner.refuse_own_hydra_settings(overrides, fixed)
        except UsageError as error:
            raise UsageError(f"{error}\n(in the run {label})") from None
        if name not in self._arms:
            self._arms[name] = Arm(name=name, baseline=not self._arms, overrides=of_factors, seeds=[], idea=job.idea)
        arm = self._arms[name]
        # Choosing a rate and judging it on the same seed would flatter it, so the first seed only chooses.
        is_first_seed = _of(overrides, ["seed"]) == _of(self._first, ["seed"])
        tunes = _RATE in self._varying and (not self._factors or is_first_seed)
        return Wanted(replace(job, label=job.spec.label or label), label, arm, "tune" if tunes else "confirm")

    def _record(self, command: str) -> SweepRecord:
        for run in self.wanted:
            spec = run.job.spec
            if run.stage == "confirm" and spec.seed not in run.arm.seeds:
                run.arm.seeds.append(spec.seed)
            if run.stage == "tune":
                run.arm.grid = sorted({*run.arm.grid, spec.optimizer.lr})
        asked = sorted(list(axis) for axis in self.axes if not within(key_of(axis[0]), BOOKKEEPING))
        usual_name = f"{slug(' '.join(self._varying) or 'multirun', 48)}-{digest(asked)[:6]}"
        varied = self._factors or self._varying
        return SweepRecord(
            format=2,
            rule=2,
            name=self.base.wandb.group or usual_name,
            question=f"What does {listed(varied)} change?" if varied else "How does this run do?",
            command=command,
            design="multirun",
            arms=[arm for arm in self._arms.values() if arm.seeds or arm.grid],
        )


def _of(overrides: Sequence[str], keys: Sequence[str]) -> list[str]:
    return [override for override in overrides if key_of(override) in keys]
