"""A sweep file as a plan: every arm checked and matched before anything is trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ablate.analysis.arms import setting_of
from ablate.analysis.contrasts import Cell
from ablate.analysis.fits import RATE, Setting, at_rate
from ablate.analysis.looks import LOOKS
from ablate.analysis.metrics import split_score
from ablate.config.overrides import check_run_count
from ablate.config.planner import Planner
from ablate.errors import UsageError
from ablate.jobs.job import Job
from ablate.jobs.run_spec import RunSpec
from ablate.model.cost import cost
from ablate.model.pairing import paired_share
from ablate.records.sweep_folder import (
    Arm,
    Entry,
    Final,
    Interaction,
    SearchPlan,
    Stage,
    SweepRecord,
    factors_of,
    labelled,
)
from ablate.spec import key_of
from ablate.study.designs import Place, lay_out, places
from ablate.study.driver import Wanted
from ablate.study.file import SweepFile
from ablate.study.ladders import (
    MOST_WORTH_SEEDS,
    WORTH_BUDGETS,
    Sharing,
    at_another_budget,
    check_predictable,
    link_rates,
    sharing_for,
)
from ablate.study.matching import match
from ablate.study.metric_needs import check_measurable, hash_of_scored_text, overrides_to_measure
from ablate.study.stacking import TOKENS_PER_PARAM, Stack
from ablate.study.trials import RESERVED_SEEDS, TUNING_SEED, Trial
from ablate.study.tuning_plan import ArmToTune, keys_by_arm, likely_rate, plan_search, tunes_several, tuning_budget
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
        """`begun` is a sweep that an earlier release planned.

        This study then takes its rungs and its first rates as they are configured, as that release did. Under the
        first rule it also keeps that rule, and the stored matching.
        """
        self.planner = planner
        self.path = path
        self.file = file
        self.arguments = list(arguments)
        self._begun = {arm.cell: arm for arm in begun.arms} if begun and begun.rule == 1 else None
        self._is_as_configured = begun is not None
        self._stack = Stack(planner.composer, self.arguments)
        self.final: Final | None = None
        self.notices: list[str] = []
        self.on_trunk: list[str] = []  # the rungs that share one
        self._added: list[str] = []  # the overrides that ablate itself gave to rungs
        self.arms: list[PlannedArm] = []
        with self._blaming("base"):
            self.common = [*self._stack.checked(file.base), *arguments]
            planner.refuse_own_hydra_settings(self.common, arguments)
            self.base = planner.spec(self.common)
            self.common += overrides_to_measure(file.metric or "", self.base)
        with self._blaming(""):
            layout = lay_out(file, self._changes_base, self.base.seed)
            all_places = places(file)
            check_run_count(len(all_places) * len(layout.arms) * file.seed_count * max(1, len(file.stress_rates)))
            if file.screen and file.screen >= len(layout.arms) - 1:
                raise UsageError(f"screen: {file.screen} would keep all {len(layout.arms) - 1} arms. Leave it out.")
        for condition in dict.fromkeys(place.condition for place in all_places):
            self._add_condition([place for place in all_places if place.condition == condition], layout.arms)
        self.tune_budget = self._plan_tuning()
        transfers = bool(file.tune and file.tune.transfers)
        link_rates([planned.arm for planned in self.arms], self.on_trunk, transfers=transfers)
        self.budgets = [
            budget for planned in self.arms if file.worth and planned.arm.baseline for budget in self._budgets(planned)
        ]
        self._by_cell = {planned.arm.cell: planned for planned in [*self.arms, *self.budgets]}
        self._refuse_twins()
        self.interactions = [
            Interaction(name=name, rung=place.name, weights=weights)
            for place in all_places
            for name, weights in layout.interactions.items()
        ]
        self._check_budget()

    def record(self, command: str) -> SweepRecord:
        file, rule = self.file, 2 if self._begun is None else 1
        name = self.base.wandb.group or self.path.stem
        carries_rates = any(planned.arm.search and planned.arm.search.source for planned in self.arms)
        needs_format_3 = carries_rates or self.budgets or self.final or file.predict or split_score(file.metric or "")
        corpora = [planned.job.corpus for planned in self.arms]
        tokenizers = {corpus.tokenizer_hash for corpus in corpora}
        is_per_byte = len(tokenizers) > 1 and all(corpus.val_bytes for corpus in corpora)
        return SweepRecord.model_validate(
            {
                "format": 3 if needs_format_3 else rule,
                "name": f"{name}-final" if self.final else name,
                "question": file.question or f"Does any arm differ from {self.arms[0].arm.name}?",
                "command": command,
                "design": file.design,
                "match": file.match,
                "metric": "sensitivity" if file.stress else file.metric,
                "margin": file.margin,
                "rule": rule,
                "plan": 1 if self._is_as_configured else 2,
                "loss": "val_bits_per_byte" if is_per_byte else "val_loss",
                "sequential": file.seeds == "auto",
                "tune_extensions": file.tune_extensions,
                "tune_budget": self.tune_budget,
                "screen": file.screen,
                "most_runs": file.budget and file.budget.runs,
                "most_seconds": file.budget and file.budget.seconds,
                "arms": [planned.arm for planned in self.arms],
                "budgets": [planned.arm for planned in self.budgets],
                "final": self.final,
                # --final moves the part of `stdlib` that is scored.
                "scored_on": None if self.final else hash_of_scored_text(file.metric or "", self.arms[0].job),
                "interactions": self.interactions,
            }
        )

    def make_final(self, final: Final) -> None:
        """Judge on other seeds and other text. Tuning and screening stay as they are, so their runs are reused."""
        shift = final.first_seed - (self.final.first_seed if self.final else self.base.seed)
        for planned in self._by_cell.values():
            planned.arm.seeds = [seed + shift for seed in planned.arm.seeds]
        self.final = final

    def _on_final_text(self, stage: Stage) -> list[str]:
        if self.final is None or stage in ("tune", "screen"):
            return []
        return [f"data.val_skip={self.final.val_skip}", f"data.val_bytes={self.final.val_bytes}"]

    def planned(self, cell: Cell) -> PlannedArm:
        return self._by_cell[cell]

    def wanted(self, trial: Trial) -> Wanted:
        planned = self.planned(trial.cell)
        words = [planned.arm.label]
        if trial.stage not in ("confirm", "worth"):
            words += [f"{key.removeprefix('optimizer.')}={value:g}" for key, value in trial.setting]
        if trial.seed != TUNING_SEED:
            words.append(f"seed={trial.seed}")
        with self._blaming(f"in the run {' '.join(words)}"):
            more = [*self._spared_evaluations(trial), *self._on_final_text(trial.stage)]
            job = self.planner.job([*planned.at(trial.seed, trial.setting), *more])
        job = replace(job, runs_alike=self._least_runs(planned.arm) if self._begun is None else 1)
        return Wanted(job, " ".join(words), planned.arm, trial.stage, trial.setting)

    def _spared_evaluations(self, trial: Trial) -> list[str]:
        """Tuning and screening use only a run's last evaluation, so the others are left out unless asked for."""
        planned = self.planned(trial.cell)
        train = planned.job.spec.train
        is_asked_for = train.eval_every != max(1, train.steps // 4) or _EVAL_EVERY in map(key_of, planned.overrides)
        is_asked_for &= f"{_EVAL_EVERY}={train.eval_every}" not in self._added
        is_spared = trial.stage in ("tune", "screen") and not is_asked_for and self._begun is None
        return [f"{_EVAL_EVERY}=null"] if is_spared else []

    def job_of(self, entry: Entry) -> Job:
        """What this study would train in the place of a stored sweep's run."""
        planned = self.planned((entry.rung, entry.arm))
        setting = setting_of(entry) if planned.arm.grid or planned.arm.search else ()
        return self.planner.job([*planned.at(entry.seed, setting), *self._on_final_text(entry.stage)])

    def is_same_question(self, stored: SweepRecord) -> bool:
        """Whether a stored sweep is this one, apart from how many seeds and how much budget it has."""
        ours = self.record("")
        settings = {"question", "design", "match", "metric", "margin", "rule", "sequential", "tune_budget", "screen"}
        settings |= {"final", "scored_on"}
        if stored.model_dump(include=settings) != ours.model_dump(include=settings):
            return False
        stored_arms, our_arms = (
            [(arm.label, arm.phase, arm.grid, arm.search, arm.seeds[:1]) for arm in sweep.arms]
            for sweep in (stored, ours)
        )
        if stored.budgets and not self.budgets:  # `worth` can be added to a sweep, and not taken away
            return False
        if stored_arms != our_arms or (stored.tune_extensions or 0) > self.file.tune_extensions:
            return False
        if stored.rule > 1:
            return [arm.hash for arm in stored.arms] == [arm.hash for arm in ours.arms]
        one_of_each_arm = {(entry.rung, entry.arm): entry for entry in reversed(stored.runs)}
        return all(self.job_of(entry).hash == entry.hash for entry in one_of_each_arm.values())

    def _add_condition(self, rungs: Sequence[Place], arms: dict[str, list[str]]) -> None:
        """Plan the arms at each rung of one condition."""
        belows, specs = [], []
        of_baseline = [line for line in next(iter(arms.values())) if not _sets_budget(line)]
        for place in rungs:
            with self._blaming(_key_of_place(place)):
                belows.append(self._stack.on_top(self.common, place.overrides))
            with self._blaming(f"{self.file.design}.{labelled(next(iter(arms)), place.name)}"):
                specs.append(self.planner.spec(self._stack.on_top(belows[-1], of_baseline)))
        sharing = (
            Sharing() if self._is_as_configured else sharing_for(self.file, rungs, specs, [*belows[0], *of_baseline])
        )
        self.on_trunk += sharing.on_trunk
        self.notices += sharing.notices
        self._added += sharing.overrides
        for place, below, spec in zip(rungs, belows, specs, strict=True):
            self.arms += self._arms_at(place, [*below, *sharing.overrides], spec, arms)
        if self.file.predict:
            baselines = [planned.arm for planned in self.arms if planned.arm.baseline]
            with self._blaming(""):
                check_predictable([arm for arm in baselines if arm.condition == rungs[0].condition])

    def _budgets(self, baseline: PlannedArm) -> Iterator[PlannedArm]:
        """The baseline for fewer steps and for more, at the learning rate that it is tuned to."""
        for factor in WORTH_BUDGETS:
            overrides = [*baseline.overrides, *at_another_budget(baseline.job.spec, factor)]
            with self._blaming("worth"):
                job = self.planner.job(overrides)
            name = f"{baseline.arm.name} for {factor:g}x the steps"
            changes = {"name": name, "grid": [], "hash": job.hash, "idea": job.idea, "flops": _flops(job)}
            arm = baseline.arm.model_copy(update=changes)
            if self.file.seeds == "auto":
                arm.seeds = arm.seeds[:MOST_WORTH_SEEDS]
            if arm.search:
                arm.search = SearchPlan(follows_baseline=True, source=baseline.arm.cell, takes_rate="always")
            yield PlannedArm(arm, overrides, job)

    def _arms_at(self, place: Place, below: list[str], rung: RunSpec, arms: dict[str, list[str]]) -> list[PlannedArm]:
        """`rung` is the baseline there. With `train.tokens_per_param`, its size sets the budget of every arm."""
        planned: list[PlannedArm] = []
        steps = [f"{TOKENS_PER_PARAM}=null", f"train.steps={rung.train.steps}"] if rung.train.tokens_per_param else []
        for name, of_arm in arms.items():
            with self._blaming(f"{self.file.design}.{labelled(name, place.name)}"):
                has_own_budget = any(key_of(line).startswith(TOKENS_PER_PARAM) for line in of_arm)
                overrides = self._stack.on_top(below if has_own_budget else [*below, *steps], of_arm)
                job = self.planner.job(overrides)
                self.planner.refuse_own_hydra_settings(overrides, self.arguments)
                baseline = planned[0].job if planned else job
                check_measurable(self.file.metric or "val_loss", job)
                if job.corpus.val_hash != baseline.corpus.val_hash:
                    raise UsageError(
                        "it would be scored on other validation text than the baseline, so the two cannot be "
                        "compared. Give all arms the same data.* keys; data.val_bytes follows the size unless set."
                    )
                if self.file.stress and RATE in map(key_of, overrides):
                    raise UsageError(f"{RATE} is set, and stress would ignore it. Use stress: [RATES].")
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
                predicted=place.predicted,
                hash=job.hash,
                idea=job.idea,
                flops=_flops(job),
                baseline=not planned,
                overrides=of_arm,
                factors=factors_of(of_arm) if self.file.factorial else {},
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
        arms = [
            ArmToTune(planned.arm.name, planned.overrides, planned.job, baselines[planned.arm.rung])
            for planned in self.arms
        ]
        with self._blaming(""):
            keys = keys_by_arm(self.file, arms)
            budget = tuning_budget(self.file, keys)
        for planned, arm, own_keys in zip(self.arms, arms, keys, strict=True):
            with self._blaming(f"{self.file.design}.{planned.arm.label}"):
                centre = arm.job.spec.optimizer.lr if self._is_as_configured else likely_rate(arm)
                search, grid = plan_search(self.planner, self.file, arm, own_keys, tunes_several(keys), centre)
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
        tuning = 0 if arm.search and arm.search.takes_rate != "never" else self.tune_budget or len(arm.grid)
        return tuning + (LOOKS[0] if self.file.seeds == "auto" else len(arm.seeds))

    def _check_budget(self) -> None:
        file = self.file
        if file.seeds == "auto" and file.seed_count < file.max_seeds:
            warn_once(
                [f"Looks fall at fixed counts of seeds, so max_seeds={file.max_seeds} stops at {file.seed_count}."]
            )
        least = sum(self._least_runs(planned.arm) for planned in self._by_cell.values() if not planned.arm.predicted)
        if file.budget and file.budget.runs and file.budget.runs < least and not file.screen:
            raise UsageError(f"{self.path}: budget: the first verdict takes at least {least} runs.")

    def _changes_base(self, override: str) -> bool:
        changed = self._stack.checked([self._stack.scaled(self.common, override) or override])
        return self.planner.spec([*self.common, *changed]).dump() != self.base.dump()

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


def _flops(job: Job) -> int:
    return cost(job.architecture).flops_per_token * job.spec.train.tokens


def _sets_budget(override: str) -> bool:
    return key_of(override).removesuffix("*") in ("train.steps", TOKENS_PER_PARAM)


def _key_of_place(place: Place) -> str:
    if place.predicted:
        return f"predict.{place.name}"
    return f"{'ladder' if place.rung else 'across'}.{place.name}"
