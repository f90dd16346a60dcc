"""A sweep file as a plan: every arm checked and matched before anything is trained."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ablate.analysis.arms import setting_of
from ablate.analysis.contrasts import Cell
from ablate.analysis.fits import RATE, Setting, at_rate
from ablate.analysis.looks import LOOKS
from ablate.analysis.metrics import METRICS
from ablate.config.overrides import check_run_count, quote_text
from ablate.config.planner import Planner
from ablate.errors import UsageError
from ablate.jobs.job import Job
from ablate.measures.needs import unmet
from ablate.measures.taking import measure_giving
from ablate.model.pairing import paired_share
from ablate.records.sweep_folder import Arm, Entry, Interaction, SweepRecord, factors_of, labelled
from ablate.spec import flatten, key_of, show, within
from ablate.study.designs import Place, lay_out, places
from ablate.study.driver import Wanted
from ablate.study.file import SweepFile
from ablate.study.matching import match
from ablate.study.trials import RESERVED_SEEDS, TUNING_SEED, Trial
from ablate.study.tuning_plan import ArmToTune, keys_by_arm, plan_search, tunes_several, tuning_budget
from ablate.terminal import warn_once

_FIRST_RULES_GRID = (0.25, 0.5, 1, 2, 4)  # times the baseline's configured rate
_EVAL_EVERY = "train.eval_every"


@dataclass(frozen=True)
class PlannedArm:
    arm: Arm
    overrides: list[str]  # all of them but the seed and what is tuned
    job: Job  # at its first seed and its configured values

    def at(self, seed: int, setting: Setting) -> list[str]:
        return [*self.overrides, *(f"{key}={value!r}" for key, value in setting), f"seed={seed}"]


class Study:
    """Overrides apply in the order base, command line, condition, rung, arm, matching."""

    def __init__(
        self, planner: Planner, path: Path, file: SweepFile, arguments: Sequence[str], begun: SweepRecord | None = None
    ) -> None:
        """`begun` is a sweep stored under the first rule, whose rule and matching this study then keeps."""
        self.planner, self.path, self.file, self.arguments = planner, path, file, list(arguments)
        self._begun = {(arm.rung, arm.name): arm for arm in begun.arms} if begun else None
        self.arms: list[PlannedArm] = []
        with self._blaming("base"):
            self.common = [*self._checked(file.base), *arguments]
            planner.refuse_own_hydra_settings(self.common, arguments)
            self.base = planner.spec(self.common)
            if (needed := file.metric and measure_giving(file.metric)) and needed not in self.base.measure:
                self.common.append(f"measure={show([*self.base.measure, needed])}")
        with self._blaming(""):
            layout, all_places = lay_out(file, self._changes_base, self.base.seed), places(file)
            check_run_count(len(all_places) * len(layout.arms) * file.seed_count * max(1, len(file.stress_rates)))
            if file.screen and file.screen >= len(layout.arms) - 1:
                raise UsageError(f"screen: {file.screen} would keep all {len(layout.arms) - 1} arms. Leave it out.")
        for place in all_places:
            with self._blaming(f"{'ladder' if place.rung else 'across'}.{place.name}"):
                below = self._on_top(self.common, place.overrides)
            self.arms += self._arms_at(place, below, layout.arms)
        self._by_cell = {(planned.arm.rung, planned.arm.name): planned for planned in self.arms}
        self.tune_budget = self._plan_tuning()
        self._refuse_twins()
        self.interactions = [
            Interaction(name=name, rung=place.name, weights=weights)
            for place in all_places
            for name, weights in layout.interactions.items()
        ]
        self._check_budget()

    def record(self, command: str) -> SweepRecord:
        file, rule = self.file, 2 if self._begun is None else 1
        corpora = [planned.job.corpus for planned in self.arms]
        is_per_byte = len({corpus.tokenizer_hash for corpus in corpora}) > 1 and all(own.val_bytes for own in corpora)
        return SweepRecord.model_validate(
            {
                "format": rule,
                "name": self.base.wandb.group or self.path.stem,
                "question": file.question or f"Does any arm differ from {self.arms[0].arm.name}?",
                "command": command,
                "design": file.design,
                "match": file.match,
                "metric": "sensitivity" if file.stress else file.metric,
                "margin": file.margin,
                "rule": rule,
                "loss": "val_bits_per_byte" if is_per_byte else "val_loss",
                "sequential": file.seeds == "auto",
                "tune_extensions": file.tune_extensions,
                "tune_budget": self.tune_budget,
                "screen": file.screen,
                "most_runs": file.budget and file.budget.runs,
                "most_seconds": file.budget and file.budget.seconds,
                "arms": [planned.arm for planned in self.arms],
                "interactions": self.interactions,
            }
        )

    def planned(self, cell: Cell) -> PlannedArm:
        return self._by_cell[cell]

    def wanted(self, trial: Trial) -> Wanted:
        planned = self.planned(trial.cell)
        words = [planned.arm.label]
        if trial.stage != "confirm":
            words += [f"{key.removeprefix('optimizer.')}={value:g}" for key, value in trial.setting]
        if trial.seed != TUNING_SEED:
            words.append(f"seed={trial.seed}")
        with self._blaming(f"in the run {' '.join(words)}"):
            job = self.planner.job([*planned.at(trial.seed, trial.setting), *self._spared_evaluations(trial)])
        job = replace(job, runs_alike=self._least_runs(planned.arm) if self._begun is None else 1)
        return Wanted(job, " ".join(words), planned.arm, trial.stage, trial.setting)

    def _spared_evaluations(self, trial: Trial) -> list[str]:
        """Tuning and screening use only a run's last evaluation, so the others are left out unless asked for."""
        planned = self.planned(trial.cell)
        train = planned.job.spec.train
        is_asked_for = train.eval_every != max(1, train.steps // 4) or _EVAL_EVERY in map(key_of, planned.overrides)
        is_spared = trial.stage in ("tune", "screen") and not is_asked_for and self._begun is None
        return [f"{_EVAL_EVERY}=null"] if is_spared else []

    def job_of(self, entry: Entry) -> Job:
        """What this study would train in the place of a stored sweep's run."""
        planned = self.planned((entry.rung, entry.arm))
        setting = setting_of(entry) if planned.arm.grid or planned.arm.search else ()
        return self.planner.job(planned.at(entry.seed, setting))

    def is_same_question(self, stored: SweepRecord) -> bool:
        """Whether a stored sweep is this one, apart from how many seeds and how much budget it has."""
        ours = self.record("")
        settings = {"question", "design", "match", "metric", "margin", "rule", "sequential", "tune_budget", "screen"}
        if stored.model_dump(include=settings) != ours.model_dump(include=settings):
            return False
        theirs, own = (
            [(arm.label, arm.grid, arm.search, arm.seeds[:1]) for arm in sweep.arms] for sweep in (stored, ours)
        )
        if theirs != own or (stored.tune_extensions or 0) > self.file.tune_extensions:
            return False
        if stored.rule > 1:
            return [arm.hash for arm in stored.arms] == [arm.hash for arm in ours.arms]
        one_of_each_arm = {(entry.rung, entry.arm): entry for entry in reversed(stored.runs)}
        return all(self.job_of(entry).hash == entry.hash for entry in one_of_each_arm.values())

    def _arms_at(self, place: Place, below: list[str], arms: dict[str, list[str]]) -> list[PlannedArm]:
        planned: list[PlannedArm] = []
        for name, own in arms.items():
            with self._blaming(f"{self.file.design}.{labelled(name, place.name)}"):
                overrides = self._on_top(below, own)
                job = self.planner.job(overrides)
                self.planner.refuse_own_hydra_settings(overrides, self.arguments)
                baseline = planned[0].job if planned else job
                self._check_measurable(job)
                if job.corpus.val_hash != baseline.corpus.val_hash:
                    raise UsageError(
                        "it would be scored on other validation text than the baseline, so the two cannot be "
                        "compared. Give all arms the same data.* keys; data.val_bytes follows the size unless set."
                    )
                if self.file.stress and RATE in map(key_of, overrides):
                    raise UsageError(f"{RATE} is set, and stress would ignore it. Give the rates as stress: [RATES].")
                matched, remainder = self._matching((place.name, name), job, baseline)
                job = self.planner.job([*overrides, *matched])
                seeds = list(range(job.spec.seed, job.spec.seed + self.file.seed_count))
                if seeds[0] <= RESERVED_SEEDS[-1] and seeds[-1] >= RESERVED_SEEDS[0]:
                    raise UsageError(f"seeds {RESERVED_SEEDS[0]} to {RESERVED_SEEDS[-1]} are kept for tuning.")
            arm = Arm(
                name=name,
                rung=place.name,
                ladder_rung=place.rung,
                condition=place.condition,
                hash=job.hash,
                baseline=not planned,
                overrides=own,
                factors=factors_of(own) if self.file.factorial else {},
                matched=matched,
                remainder=remainder,
                seeds=seeds,
            )
            if planned:
                is_paired = job.spec.seed == baseline.spec.seed
                arm.paired_share = paired_share(job.architecture, baseline.architecture) if is_paired else 0.0
            planned.append(PlannedArm(arm, [line for line in [*overrides, *matched] if key_of(line) != "seed"], job))
        return planned

    def _matching(self, cell: Cell, job: Job, baseline: Job) -> tuple[list[str], float | None]:
        if self._begun is not None:
            if cell not in self._begun:
                raise UsageError("the stored sweep has no such arm.")
            return self._begun[cell].matched, self._begun[cell].remainder
        if self.file.match == "none":
            return [], None
        return match(job.architecture, baseline.architecture, self.file.match)

    def _plan_tuning(self) -> int | None:
        """Give each arm its search and its first rates, and return the budget of a search over several keys."""
        baselines = {planned.arm.rung: planned.job for planned in self.arms if planned.arm.baseline}
        arms = [ArmToTune(own.arm.name, own.overrides, own.job, baselines[own.arm.rung]) for own in self.arms]
        with self._blaming(""):
            keys = keys_by_arm(self.file, arms)
            budget = tuning_budget(self.file, keys)
        for planned, arm, own_keys in zip(self.arms, arms, keys, strict=True):
            with self._blaming(f"{self.file.design}.{planned.arm.label}"):
                search, grid = plan_search(self.planner, self.file, arm, own_keys, tunes_several(keys))
            if self._begun is not None and search:
                five_rates = [float(f"{arm.baseline.spec.optimizer.lr * factor:.4g}") for factor in _FIRST_RULES_GRID]
                grid = grid if search.has_own_grid else five_rates
                search = None
            planned.arm.search, planned.arm.grid = search, grid
        return budget

    def _least_runs(self, arm: Arm) -> int:
        """The runs that an arm takes at least, up to its first verdict."""
        if self.file.stress:
            return len(arm.grid) * len(arm.seeds)
        return (self.tune_budget or len(arm.grid)) + (LOOKS[0] if self.file.seeds == "auto" else len(arm.seeds))

    def _check_budget(self) -> None:
        file = self.file
        if file.seeds == "auto" and file.seed_count < file.max_seeds:
            warn_once(
                [f"Looks fall at fixed counts of seeds, so max_seeds={file.max_seeds} stops at {file.seed_count}."]
            )
        least = sum(self._least_runs(planned.arm) for planned in self.arms)
        if file.budget and file.budget.runs and file.budget.runs < least and not file.screen:
            raise UsageError(f"{self.path}: budget: the first verdict takes at least {least} runs.")

    def _check_measurable(self, job: Job) -> None:
        metric = METRICS[self.file.metric or "val_loss"]
        if reason := unmet(metric.needs, job):
            raise UsageError(f"it would have no {metric.name}: {reason}.")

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

    def _refuse_twins(self) -> None:
        """Arms that differ only in where the search for the rate starts are twins too."""
        seen: dict[tuple[str, int], PlannedArm] = {}
        for planned in self.arms:
            tuned = [key.key for key in planned.arm.search.keys] if planned.arm.search else []
            tunes_the_rate = RATE in tuned or bool(planned.arm.grid)
            config = f"{self.planner.job(planned.at(0, at_rate(1e-3) if tunes_the_rate else ())).hash} {tuned}"
            for seed in planned.arm.seeds:
                if (twin := seen.setdefault((config, seed), planned)) is not planned:
                    raise UsageError(
                        f"{self.path}: {self.file.design}: {twin.arm.label} and {planned.arm.label} have one config "
                        "and the same seeds, apart from what is tuned. For a baseline against itself, use noise_floor. "
                        "To compare two learning rates, add tune: none."
                    )

    @contextmanager
    def _blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.path}: {f'{key}: ' if key else ''}{error}") from None
