"""A sweep file as a plan: every arm checked and matched before anything is trained."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ablate.analysis.metrics import METRICS
from ablate.config.overrides import check_run_count, quote_text
from ablate.config.planner import Planner
from ablate.errors import UsageError
from ablate.jobs.job import Job
from ablate.measures.needs import unmet
from ablate.measures.taking import measure_giving
from ablate.records.sweep_folder import Arm, Entry, Interaction, SweepRecord, factors_of, labelled
from ablate.spec import flatten, key_of, show, within
from ablate.study.designs import lay_out, rungs
from ablate.study.driver import Wanted
from ablate.study.file import SweepFile
from ablate.study.matching import match
from ablate.study.protocol import TUNING_SEED, Trial

_DEFAULT_GRID = (0.25, 0.5, 1, 2, 4)  # times the configured rate


@dataclass(frozen=True)
class PlannedArm:
    arm: Arm
    overrides: list[str]  # all of them but the seed and a tuned rate
    job: Job  # at its first seed and its configured rate

    def at(self, seed: int, lr: float | None) -> list[str]:
        return [*self.overrides, *([f"optimizer.lr={lr!r}"] if lr else []), f"seed={seed}"]


class Study:
    """Overrides apply in the order base, command line, rung, arm, matching."""

    def __init__(self, planner: Planner, path: Path, file: SweepFile, arguments: Sequence[str]) -> None:
        self.planner, self.path, self.file, self.arguments = planner, path, file, list(arguments)
        self.arms: list[PlannedArm] = []
        with self._blaming("base"):
            self.common = [*self._checked(file.base), *arguments]
            planner.refuse_own_hydra_settings(self.common, arguments)
            self._refuse_a_rate(self.common if file.grid else [])
            self.base = planner.spec(self.common)
            if (needed := file.metric and measure_giving(file.metric)) and needed not in self.base.measure:
                self.common.append(f"measure={show([*self.base.measure, needed])}")
        with self._blaming(""):
            layout, ladder = lay_out(file, self._changes_base, self.base.seed), rungs(file)
            tuning_runs = 0 if file.tune == "none" else len(file.grid or _DEFAULT_GRID)
            check_run_count(
                len(ladder) * len(layout.arms) * (tuning_runs * file.seeds if file.stress else tuning_runs + file.seeds)
            )
        for rung, overrides in ladder.items():
            with self._blaming(f"ladder.{rung}"):
                below = self._on_top(self.common, overrides)
                self._refuse_a_rate(below[len(self.common) :] if file.grid else [])
            self.arms += self._rung(rung, below, layout.arms)
        self._refuse_twins()
        self._by_name = {(planned.arm.rung, planned.arm.name): planned for planned in self.arms}
        self.interactions = [
            Interaction(name=name, rung=rung, weights=weights)
            for rung in ladder
            for name, weights in layout.interactions.items()
        ]

    def record(self, command: str) -> SweepRecord:
        file = self.file
        return SweepRecord(
            name=self.base.wandb.group or self.path.stem,
            question=file.question or f"Does any arm differ from {self.arms[0].arm.name}?",
            command=command,
            design=file.design,
            match=file.match,
            metric="sensitivity" if file.stress else file.metric,
            margin=file.margin,
            tune_extensions=file.tune_extensions,
            arms=[planned.arm for planned in self.arms],
            interactions=self.interactions,
        )

    def wanted(self, trial: Trial) -> Wanted:
        planned = self._by_name[trial.rung, trial.arm]
        label = planned.arm.label
        if trial.stage != "confirm":
            label += f" lr={trial.lr:g}"
        if trial.stage != "tune":
            label += f" seed={trial.seed}"
        with self._blaming(f"in the run {label}"):
            return Wanted(self.planner.job(planned.at(trial.seed, trial.lr)), label, planned.arm, trial.stage)

    def job_of(self, entry: Entry) -> Job:
        """What this study would train in the place of a stored sweep's run."""
        planned = self._by_name[entry.rung, entry.arm]
        return self.planner.job(planned.at(entry.seed, entry.lr if planned.arm.grid else None))

    def is_same_question(self, stored: SweepRecord) -> bool:
        """Whether a stored sweep is this one, or this one with fewer seeds."""
        ours = self.record("")
        settings = {"question", "design", "match", "metric", "margin"}
        if stored.model_dump(include=settings) != ours.model_dump(include=settings):
            return False
        if [(arm.label, arm.grid, arm.seeds[:1]) for arm in stored.arms] != [
            (arm.label, arm.grid, arm.seeds[:1]) for arm in ours.arms
        ]:
            return False
        if (stored.tune_extensions or 0) > self.file.tune_extensions:
            return False
        one_of_each_arm = {(entry.rung, entry.arm): entry for entry in reversed(stored.runs)}
        return all(self.job_of(entry).hash == entry.hash for entry in one_of_each_arm.values())

    def _rung(self, rung: str, below: list[str], arms: dict[str, list[str]]) -> list[PlannedArm]:
        planned: list[PlannedArm] = []
        for name, own in arms.items():
            with self._blaming(f"{self.file.design}.{labelled(name, rung)}"):
                overrides = self._on_top(below, own)
                self._refuse_a_rate(overrides[len(below) :] if self.file.tune != "none" else [])
                job = self.planner.job(overrides)
                self.planner.refuse_own_hydra_settings(overrides, self.arguments)
                baseline = planned[0].job if planned else job
                self._check_measurable(job)
                if job.corpus.val_hash != baseline.corpus.val_hash:
                    raise UsageError(
                        "it would be scored on other validation text than the baseline, so the two cannot be "
                        "compared. Give all arms the same data.* keys; data.val_bytes follows the size unless set."
                    )
                matched, remainder = list[str](), None
                if self.file.match != "none":
                    matched, remainder = match(job.architecture, baseline.architecture, self.file.match)
                    job = self.planner.job([*overrides, *matched])
                seeds = list(range(job.spec.seed, job.spec.seed + self.file.seeds))
                if TUNING_SEED in seeds:
                    raise UsageError(f"seed {TUNING_SEED} is kept for tuning.")
            arm = Arm(
                name=name,
                rung=rung,
                baseline=not planned,
                overrides=own,
                factors=factors_of(own) if self.file.factorial else {},
                matched=matched,
                remainder=remainder,
                seeds=seeds,
                grid=self._grid(baseline),
            )
            planned.append(PlannedArm(arm, [line for line in [*overrides, *matched] if key_of(line) != "seed"], job))
        return planned

    def _check_measurable(self, job: Job) -> None:
        metric = METRICS[self.file.metric or "val_loss"]
        if reason := unmet(metric.needs, job):
            raise UsageError(f"it would have no {metric.name}: {reason}.")

    def _grid(self, baseline: Job) -> list[float]:
        if self.file.tune == "none":
            return []
        return self.file.grid or [float(f"{baseline.spec.optimizer.lr * factor:.4g}") for factor in _DEFAULT_GRID]

    def _changes_base(self, override: str) -> bool:
        changed = self._checked([self._scaled(self.common, override) or override])
        return self.planner.spec([*self.common, *changed]).dump() != self.base.dump()

    def _on_top(self, below: list[str], own: Sequence[str]) -> list[str]:
        overrides = list(below)
        for override in own:
            scaled = self._scaled(overrides, override)
            overrides += [scaled] if scaled else self._not_on_the_command_line([override])
        return overrides

    def _scaled(self, below: list[str], override: str) -> str | None:
        """KEY*=FACTOR as KEY=VALUE, by which a file can follow whatever size it is run at."""
        key, factor = key_of(override), override.partition("=")[2]
        if not key.endswith("*"):
            return None
        key = key.removesuffix("*")
        value = dict(flatten(self.planner.composer.values(below))).get(key)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise UsageError(
                f"{override}: {key} is {'not set' if value is None else 'no number'}, so it has no multiple."
            )
        if not re.fullmatch(r"\d{1,6}(\.\d+)?", factor):
            raise UsageError(f"{override}: the factor should be a number, such as 2 or 0.5.")
        product = value * float(factor)
        return f"{key}={round(product) if isinstance(value, int) else float(f'{product:.6g}')}"

    def _checked(self, overrides: Sequence[str]) -> list[str]:
        quoted = [quote_text(override) for override in overrides]
        for override in self.planner.composer.parse(quoted):
            if override.is_hydra_override():
                raise UsageError(f"{override.input_line} belongs on the command line.")
            if override.is_sweep_override():
                raise UsageError(f"{override.input_line} has several values. Make each an arm, or use one_factor.")
        return quoted

    def _not_on_the_command_line(self, overrides: Sequence[str]) -> list[str]:
        given = {key_of(argument): argument for argument in self.arguments if not self._adds_an_option(argument)}
        for key in (key_of(override) for override in overrides if not self._adds_an_option(override)):
            if key in given and key != "seed":
                raise UsageError(f"it sets {key}, so {given[key]} on the command line would be ignored.")
            if within(key, ("output_dir", "label", "stale", "wandb", "measure")):
                raise UsageError(f"{key} applies to the whole sweep, and belongs in base.")
        return self._checked(overrides)

    def _adds_an_option(self, override: str) -> bool:
        return override.startswith("+") and key_of(override) in self.planner.composer.groups()

    def _refuse_a_rate(self, overrides: Sequence[str]) -> None:
        if "optimizer.lr" in map(key_of, overrides):
            raise UsageError("optimizer.lr is set, and tuning would ignore it. Add tune: none, or leave it out.")

    def _refuse_twins(self) -> None:
        seen: dict[tuple[str, int], PlannedArm] = {}
        for planned in self.arms:
            config = self.planner.job(planned.at(0, None)).hash
            for seed in planned.arm.seeds:
                if (twin := seen.setdefault((config, seed), planned)) is not planned:
                    raise UsageError(
                        f"{self.path}: {self.file.design}: {twin.arm.label} and {planned.arm.label} have one config "
                        "and the same seeds, so they would be the same runs. For a baseline against itself, use "
                        "noise_floor."
                    )

    @contextmanager
    def _blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.path}: {f'{key}: ' if key else ''}{error}") from None
