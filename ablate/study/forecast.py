"""What a sweep is expected to cost, the most that it can, and the smallest effect that it can find.

The protocol is followed with stored results where there are any, and with made-up ones from there on. Times and noise
come from stored runs of about the same size.
"""

import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ablate.execute.stored_match import StoredMatch, look_up
from ablate.jobs.job import Job
from ablate.method.plan import Arm, Cell
from ablate.method.protocol import Protocol
from ablate.method.stats.intervals import ALPHA, smallest_effect
from ablate.method.stats.looks import Looks
from ablate.method.trials import SCREENING_SEEDS, Outcome, Outcomes, Round, Trial
from ablate.method.tuning.fits import USUAL_CURVATURE
from ablate.method.tuning.tuner import most_challenges
from ablate.model.cost import cost
from ablate.store.configs import RATE
from ablate.store.metrics import METRICS
from ablate.store.outputs import Store
from ablate.store.sweep import SweepRecord
from ablate.study.history import take_history
from ablate.study.home import find_home
from ablate.study.multirun import Multirun
from ablate.study.pace import Pace, pooled_sd
from ablate.study.plan import Study

Forecast = dict[str, Any]

_REHEARSALS = 20
_LOG_BYTES_PER_STEP = 800  # metrics.jsonl and wandb's own log
_USUAL_EFFECT = 2.7  # margins: the median of the published effects, whose logarithms have an SD of 1.5


@dataclass
class _Course:
    """One way that a sweep could go."""

    done: set[str] = field(default_factory=set)
    rounds: list[list[Job]] = field(default_factory=list)  # what is left to train

    @property
    def left(self) -> list[Job]:
        return [job for jobs in self.rounds for job in jobs]


def of_study(study: Study, devices: int | None) -> Forecast:
    record, store = study.record(""), Store(study.base.root)
    rehearsal = _Rehearsal(study, record, store, Pace(study.arms[0].job, store, devices))
    if study.on_trunk:
        rehearsal.pace.trunk_steps = max(
            planned.job.spec.train.steps for planned in study.arms if not planned.arm.predicted
        )
    courses = [rehearsal.course(0)]
    noise, noise_basis = rehearsal.noise()
    if courses[0].left:
        courses = [rehearsal.course(seed, noise) for seed in range(_REHEARSALS)]
    pace = rehearsal.pace
    done = min(len(course.done) for course in courses)
    most = [planned.job for planned in [*study.arms, *study.budgets] for _ in range(_most_runs(planned.arm, record))]
    forecast: Forecast = _costs(courses, pace) | {"name": rehearsal.name, "done": done}
    is_certain = all(len(course.left) == len(courses[0].left) for course in courses) and not record.sequential
    if is_certain and not (courses[0].left and any(arm.search or arm.grid for arm in record.arms)):
        most_runs = forecast["runs"]
    else:
        most_runs = max(forecast["runs"], min(_after_screening(record, len(most)), record.most_runs or len(most)))
    each = statistics.mean(map(pace.seconds, most))
    most_seconds = max(forecast["seconds"], math.ceil((most_runs - done) / pace.devices) * each)
    if record.most_seconds:
        forecast["seconds"] = min(forecast["seconds"], record.most_seconds)
        most_seconds = min(most_seconds, record.most_seconds)
    if not courses[0].left:
        most_runs, most_seconds = forecast["runs"], 0.0
    forecast |= {"most_runs": most_runs, "most_seconds": most_seconds}
    return forecast | _power(record, noise, noise_basis) | _stale(rehearsal.matches(), study.base.stale)


def of_multirun(multirun: Multirun, devices: int | None) -> Forecast:
    record = multirun.record("")
    store = Store(multirun.base.root)
    folder, name = find_home(multirun.base.root, record, multirun.is_same_question)
    jobs = [run.within(folder, name) for run in multirun.jobs]
    matches = [look_up(job, store) for job in jobs]
    pace = Pace(jobs[0], store, devices)
    left = [job for job, stored in zip(jobs, matches, strict=True) if not stored.is_trained]
    course = _Course({job.hash for job in jobs} - {job.hash for job in left}, [left])
    forecast = _costs([course], pace) | {"name": name, "done": len(course.done)}
    forecast |= {"most_runs": forecast["runs"], "most_seconds": forecast["seconds"]}
    return forecast | _power(record, *pace.paired_sd()) | _stale(matches, multirun.base.stale)


def _costs(courses: Sequence[_Course], pace: Pace) -> Forecast:
    def disk_bytes(job: Job) -> int:
        return 4 * cost(job.architecture).params + job.spec.train.steps * _LOG_BYTES_PER_STEP

    def seconds(course: _Course) -> float:
        return sum(pace.of_round(map(pace.seconds, jobs)) for jobs in course.rounds)

    return {
        "runs": round(statistics.mean(len(course.done) + len(course.left) for course in courses)),
        "seconds": statistics.mean(map(seconds, courses)),
        "devices": pace.devices,
        "seconds_basis": f"on {pace.where}, {pace.basis}",
        "disk_bytes": round(statistics.mean(sum(map(disk_bytes, course.left)) for course in courses)),
    }


def _most_runs(arm: Arm, sweep: SweepRecord) -> int:
    if sweep.procedure == "stress":
        return len(arm.grid) * len(arm.seeds)
    # An arm that a challenge moves is trained again. That is counted once, though it may happen more often.
    is_challenged = arm.search is not None and sweep.judged_metric.is_loss
    passes = 1 + is_challenged + bool(sweep.earlier_ideas)
    runs = passes * len(arm.seeds) + (len(SCREENING_SEEDS) if sweep.screen else 0)
    if arm in sweep.budgets:
        return len(arm.seeds)
    if is_challenged:
        keys = max(len(other.search.keys) for other in sweep.arms if other.search)
        runs += 2 * max(1, keys) * most_challenges(len(arm.seeds))
    if sweep.tune_budget:
        return runs + sweep.tune_budget
    starts_with_three = arm.search and not arm.search.has_own_grid
    return runs + (len(arm.grid) + sweep.tune_extensions + bool(starts_with_three) if arm.grid else 0)


def _after_screening(sweep: SweepRecord, runs: int) -> int:
    places = sum(arm.baseline for arm in sweep.arms)
    left_out = len(sweep.arms) - places * (1 + sweep.screen) if sweep.screen else 0
    return runs - left_out * sweep.seed_count


def _power(sweep: SweepRecord, noise: float | None, basis: str) -> Forecast:
    names = list(dict.fromkeys(arm.name for arm in sweep.arms if not arm.baseline))
    contrasts = len(sweep.plan.contrasts("", names[sweep.screen :] if sweep.screen else ()))
    seeds = sweep.seed_count
    effect = None
    if noise and contrasts and seeds > 1:
        level = Looks(sweep.plan).level(seeds, ALPHA / contrasts)
        effect = noise * smallest_effect(level, seeds)
    unit = METRICS[sweep.metric or "val_loss"].unit
    return {"smallest_effect": effect, "unit": unit, "seeds": seeds, "paired_sd": noise, "paired_sd_basis": basis}


def _stale(matches: Sequence[StoredMatch], policy: str) -> Forecast:
    return {
        "stale": sum(bool(stored.stale) for stored in matches),
        "stale_reasons": Counter(reason for stored in matches for reason in stored.stale),
        "to_score": sum(stored.is_trained and not stored.is_done for stored in matches),
        "reuses_stale": policy == "reuse",
        "repeat_reasons": Counter(reason for stored in matches for reason in stored.lacks),
    }


class _Rehearsal:
    def __init__(self, study: Study, record: SweepRecord, store: Store, pace: Pace) -> None:
        self.study, self.record, self.store, self.pace = study, record, store, pace
        self.folder, self.name = find_home(study.base.root, record, study.is_same_question)
        take_history(record, study.base.root, self.folder)
        self.metric = record.judged_metric
        self._baselines = {arm.rung: (arm.rung, arm.name) for arm in record.arms if arm.baseline}
        self._looked_up: dict[Trial, tuple[Job, StoredMatch]] = {}
        self._values: dict[Cell, dict[int, float]] = {
            (arm.rung, arm.name): {} for arm in [*record.arms, *record.budgets]
        }

    def matches(self) -> list[StoredMatch]:
        """Where the tuning is stale the protocol cannot be followed, so the stored sweep says what came after it."""
        found = {job.hash: stored for job, stored in self._looked_up.values()}
        if self.folder.exists():
            for entry in self.folder.record().runs:
                found.setdefault(entry.hash, look_up(self.study.job_for(entry.trial).job, self.store))
        return list(found.values())

    def noise(self) -> tuple[float | None, str]:
        """The SD of a paired difference, in the metric's unit."""
        groups = []
        for cell, values in self._values.items():
            baseline = self._values[self._baselines[cell[0]]]
            paired = [value - baseline[index] for index, value in values.items() if index in baseline]
            if len(paired) > 1 and cell != self._baselines[cell[0]]:
                groups.append(paired)
        if sum(len(group) - 1 for group in groups) >= 2:
            return pooled_sd(groups), "from this sweep's own runs"
        given = self.study.file.noise
        return self.pace.paired_sd(given) if self.metric.is_loss else (given, "as given" if given else "")

    def course(self, seed: int, noise: float | None = None) -> _Course:
        course = _Course()
        imagined = set[Cell]()
        made_up = self._made_up(random.Random(seed), noise)
        counted_already: set[object] = set()

        def results_of(current: Round) -> Outcomes:
            results, left, newly_imagined = {}, [], set()
            for trial in current.trials:
                job = self.study.by_cell[trial.cell].job
                # A setting that follows from made-up losses is nowhere in the store.
                is_real = not (trial.setting and self._rests_on(trial.cell) & imagined)
                job, stored = self._look_up(trial) if is_real else (job, StoredMatch())
                identity = job.hash if is_real else trial
                if stored.is_trained:
                    course.done.add(job.hash)
                    results[trial] = self._stored(trial, stored)
                    continue
                results[trial] = made_up(trial)
                if trial.stage == "tune":
                    newly_imagined.add(trial.cell)
                if identity not in counted_already:
                    counted_already.add(identity)
                    left.append(job)
            imagined.update(newly_imagined)
            course.rounds.append(left)
            return results

        Protocol(self.record.plan).follow(results_of)
        return course

    def _rests_on(self, cell: Cell) -> set[Cell]:
        search = self.study.by_cell[cell].arm.search
        if search and search.source:
            return {cell} | self._rests_on(search.source)
        return {cell, self._baselines[cell[0]]} if search and search.follows_baseline else {cell}

    def _look_up(self, trial: Trial) -> tuple[Job, StoredMatch]:
        if trial not in self._looked_up:
            job = self.study.job_for(trial).within(self.folder, self.name)
            self._looked_up[trial] = job, look_up(job, self.store)
        return self._looked_up[trial]

    def _stored(self, trial: Trial, stored: StoredMatch) -> Outcome | None:
        """A run that has yet to be scored on more text is taken to score as it has so far."""
        assert stored.record is not None
        outcome = self.record.outcome_of(stored.record, times=trial.text) or self.record.outcome_of(stored.record)
        if trial.stage == "confirm" and outcome and outcome.value is not None:
            self._values[trial.cell][self.study.by_cell[trial.cell].arm.seeds.index(trial.seed)] = outcome.value
        return outcome

    def _made_up(self, rng: random.Random, noise: float | None) -> Callable[[Trial], Outcome]:
        """Each arm is at the level of its stored runs. Without any, its effect and its best rate are drawn."""
        metric = self.metric
        found = [stored.found for _, stored in self._looked_up.values() if stored.found]
        lowest_loss = min([*(run.objective for _, run in found), 3.0])
        levels = dict[Cell, float]()
        best_rates = dict[Cell, float]()
        for planned in [*self.study.arms, *self.study.budgets]:
            cell = (planned.arm.rung, planned.arm.name)
            baseline = self._baselines[planned.arm.rung]
            start = levels.get(baseline, lowest_loss if metric.is_loss else 0.5)
            effect = rng.choice([-1, 1]) * metric.margin * rng.lognormvariate(math.log(_USUAL_EFFECT), 1.5)
            drawn = start if cell == baseline or self.record.design == "noise_floor" else start + effect
            levels[cell] = statistics.mean(self._values[cell].values() or [drawn])
            search, grid = planned.arm.search, planned.arm.grid
            centre = grid[1] if search and grid and not search.has_own_grid else planned.job.spec.optimizer.lr
            best_rates[cell] = math.log2(centre) + rng.uniform(-1, 1)
        for arm in self.record.arms:  # a rate that is carried up is taken to transfer
            if arm.search and arm.search.source:
                best_rates[arm.cell] = best_rates[arm.search.source]
        spread = (noise or 1.5 * metric.margin) / math.sqrt(2)

        def outcome(trial: Trial) -> Outcome:
            rate = dict(trial.setting).get(RATE)
            octaves = math.log2(rate) - best_rates[trial.cell] if rate else 0.0
            loss = lowest_loss + USUAL_CURVATURE * octaves**2
            if not metric.is_loss:
                return Outcome(loss + rng.gauss(0, 0.01), levels[trial.cell] + rng.gauss(0, spread))
            value = levels[trial.cell] + USUAL_CURVATURE * octaves**2 + rng.gauss(0, spread)
            return Outcome(value, value)

        return outcome
