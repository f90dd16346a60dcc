"""The protocol: a pure function from the outcomes so far to the next trials.

It tunes the baselines and then the other arms, screens them if asked to, and confirms on fresh seeds, look by
look. It reads no file and no clock, so the same outcomes lead to the same trials wherever a sweep goes on.
"""

import math
import statistics
from collections.abc import Callable, Sequence

from ablate.method.findings import because
from ablate.method.grids import evidence_from_grid, whole_grid
from ablate.method.plan import Arm, Cell, Plan
from ablate.method.stats.evidence import Evidence
from ablate.method.stats.intervals import REFINE_AFTER, looks_up_to, refinements_before
from ablate.method.stats.ledger import Ledger
from ablate.method.trials import SCREENING_SEEDS, TUNING_SEED, Backend, Ending, Outcomes, Round, Rounds, Stage, Trial
from ablate.method.tuning.fits import CarriedFit, Carry, Fit, Observation, best_rate, carry_to
from ablate.method.tuning.searches import search_for


class Protocol:
    """One pass through a plan. Its attributes say what it has found so far."""

    def __init__(
        self,
        plan: Plan,
        on_look: Callable[[Ledger, int], object] = lambda ledger, seeds: None,
        before_predicted: Callable[[str], object] = lambda phase: None,
    ) -> None:
        """`before_predicted` is called with the name of each predicted rung, before any of its runs is asked for."""
        self.plan = plan
        self._on_look = on_look
        self._before_predicted = before_predicted
        self._arms = {arm.cell: arm for arm in [*plan.arms, *plan.budgets]}
        self._searches = {cell: search for cell, arm in self._arms.items() if (search := search_for(arm, plan))}
        self._looks = looks_up_to(plan.seed_count) if plan.sequential else [plan.seed_count]
        self.cells = {cell: Evidence() for cell in self._arms}
        self.first_fits: dict[Cell, Fit | None] = {}  # before any refinement
        self.carries: dict[Cell, Carry] = {}
        self.screening: dict[str, float | None] = {}  # each arm's score against the baseline, best first
        self.ledgers: dict[str, Ledger] = {}  # by phase
        self._open_ledgers()

    @property
    def values(self) -> dict[Cell, list[float | None]]:
        return {cell: evidence.values for cell, evidence in self.cells.items()}

    @property
    def screened_out(self) -> list[str]:
        return list(self.screening)[self.plan.screen :]

    def follow(self, backend: Backend) -> Ending | None:
        """Go to the end, or to a look that the budget of runs cannot pay for. None: the backend went no further."""
        rounds = self._rounds()
        runs = 0
        try:
            current = next(rounds)
            while True:
                runs += len(current.trials)
                if self.plan.most_runs and runs + current.runs_to_next_look > self.plan.most_runs:
                    self._stop_early()
                    return "budget"
                outcomes = backend(current) if current.trials else {}
                if outcomes is None:
                    self._stop_early()
                    return None
                current = rounds.send(outcomes)
        except StopIteration as end:
            ending: Ending = end.value
            return ending

    def _rounds(self) -> Rounds[Ending]:
        if self.plan.procedure != "search":
            outcomes = yield whole_grid(self.plan)
            self.cells = {arm.cell: evidence_from_grid(arm, self.plan, outcomes) for arm in self.plan.arms}
            self.ledgers[""].look(self.plan.seed_count, self.cells)
        else:
            for phase in self.plan.phases:
                if phase:
                    self._before_predicted(phase)
                yield from self._tune(phase)
                if self.plan.screen and not phase:
                    yield from self._screen()
                yield from self._confirm(self.ledgers[phase])
        return "seeds" if any(ledger.open_cells for ledger in self.ledgers.values()) else "decided"

    def _stop_early(self) -> None:
        """Say what each contrast that has had no look is waiting for."""
        for cell in self._searches.keys() - self.first_fits.keys():
            self.cells[cell].obstacle = because("tuning_unfinished", arm=self._arms[cell].name)
        for ledger in self.ledgers.values():
            if not ledger.evidence_at:
                ledger.close_blocked(self._looks[0], self.cells)

    def _tune(self, phase: str) -> Rounds[None]:
        """An arm that starts from another's best rate, or takes it, waits until that one has found it."""
        arms = [arm for arm in self._arms.values() if arm.phase == phase and arm.name not in self.screened_out]
        searching = {arm.cell: self._searches[arm.cell] for arm in arms if arm.cell in self._searches}
        baselines = self.plan.baselines
        is_first_round = True
        while searching:
            trials = []
            for cell, search in list(searching.items()):
                arm = self._arms[cell]
                baseline = baselines[arm.rung].cell
                assert arm.search is not None
                if arm.search.follows_baseline and (arm.search.source or baseline) in searching:
                    continue
                if carry := carry_to(cell, self._arms, self.first_fits):
                    self.carries[cell] = carry
                    self._carry_rates()
                    del self._searches[cell]
                settings = [] if carry or self.cells[baseline].obstacle else search.ask(self._start(arm, baseline))
                trials += [Trial(cell, "tune", TUNING_SEED, setting) for setting in settings]
                if not settings:
                    del searching[cell]
                    self._settle(arm, self.cells[baseline])
            # Setting by setting, so that runs which start together compile different graphs.
            in_order = sorted(trials, key=lambda trial: trial.setting)
            self._tell(trials, (yield Round("tune" if is_first_round else "tune_further", in_order)))
            searching = {cell: search for cell, search in searching.items() if not self.cells[cell].obstacle}
            is_first_round = False

    def _start(self, arm: Arm, baseline: Cell) -> float | None:
        """The rate that an arm's search starts from, if it follows another's."""
        if arm.search and arm.search.source:
            return best_rate(self.cells[arm.search.source].fit)
        if baseline in self._searches:
            return self._searches[baseline].best_rate
        return best_rate(self.cells[baseline].fit)

    def _carry_rates(self) -> None:
        for cell, carry in self.carries.items():
            if fit := self.cells[carry.source].fit:
                self._take_fit(cell, CarriedFit(fit, carry.drift))

    def _take_fit(self, cell: Cell, fit: Fit) -> None:
        self.cells[cell].fit = fit
        self.cells[cell].setting = fit.best or ()

    def _tell(self, trials: Sequence[Trial], outcomes: Outcomes) -> None:
        for cell in dict.fromkeys(trial.cell for trial in trials):
            of_arm = {trial: outcomes[trial] for trial in trials if trial.cell == cell}
            self.cells[cell].tried |= of_arm
            if all(of_arm.values()):
                runs = [Observation(trial.seed, trial.setting, run.loss) for trial, run in of_arm.items() if run]
                self._take_fit(cell, self._searches[cell].tell(runs))
            else:
                self.cells[cell].obstacle = because("tuning_unfinished", arm=self._arms[cell].name)

    def _settle(self, arm: Arm, baseline: Evidence) -> None:
        evidence = self.cells[arm.cell]
        self.first_fits[arm.cell] = evidence.fit
        if evidence.fit is None:
            evidence.obstacle = baseline.obstacle or because("tuning_unfinished", arm=arm.name)
        elif evidence.fit.best is None:
            evidence.obstacle = because("diverged_at_every_rate", arm=arm.name)

    def _screen(self) -> Rounds[None]:
        """Rank the arms by their tuning runs where those give the metric, and otherwise by two seeds of their own."""
        usable = [arm.cell for arm in self.plan.arms if not arm.predicted and not self.cells[arm.cell].obstacle]
        fits = {cell: fit for cell in usable if (fit := self.cells[cell].fit)}
        units = {outcome.unit for cell in usable for outcome in self.cells[cell].tried.values() if outcome}
        if self.plan.metric.is_loss and units <= {1.0} and len(fits) == len(usable):
            scores = {cell: fit.lowest_loss for cell, fit in fits.items()}
        else:
            scores = yield from self._scores_on_own_seeds(usable)
        gaps: dict[str, list[float]] = {}
        for contrast in self.ledgers[""].states:
            if contrast.kind == "comparison":
                own = scores.get((contrast.rung, contrast.name), math.inf)
                gaps.setdefault(contrast.name, []).append(own - scores.get((contrast.rung, contrast.baseline), 0.0))
        means = {name: statistics.fmean(of_arm) for name, of_arm in gaps.items() if all(map(math.isfinite, of_arm))}
        self.screening = {name: means.get(name) for name in sorted(gaps, key=lambda name: means.get(name, math.inf))}
        self._open_ledgers()

    def _scores_on_own_seeds(self, cells: Sequence[Cell]) -> Rounds[dict[Cell, float]]:
        trials = [Trial(cell, "screen", seed, self.cells[cell].setting) for seed in SCREENING_SEEDS for cell in cells]
        outcomes = yield Round("screen", trials)
        sign = -1 if self.plan.metric.higher_is_better else 1
        scores = dict.fromkeys(cells, 0.0)
        for trial in trials:
            outcome = outcomes[trial]
            if outcome is None:
                self.cells[trial.cell].obstacle = because("tuning_unfinished", arm=self._arms[trial.cell].name)
            if outcome is None or outcome.value is None:
                scores[trial.cell] = math.inf
            else:
                scores[trial.cell] += sign * outcome.value / len(SCREENING_SEEDS)
        return scores

    def _confirm(self, ledger: Ledger) -> Rounds[None]:
        trained = 0
        for seeds in sorted({*self._looks, *(after for after in REFINE_AFTER if after < self._looks[-1])}):
            ledger.close_blocked(trained, self.cells)
            open_cells = ledger.open_cells
            cells = [cell for cell in self._arms if cell in open_cells]
            if not cells:
                break
            if trained in REFINE_AFTER:
                yield from self._refine(cells, TUNING_SEED + refinements_before(seeds), len(cells) * (seeds - trained))
            yield from self._add_seeds([cell for cell in cells if not self.cells[cell].obstacle], range(trained, seeds))
            trained = seeds
            if seeds in self._looks:
                ledger.look(seeds, self.cells)
                self._on_look(ledger, seeds)

    def _refine(self, cells: Sequence[Cell], seed: int, runs_to_next_look: int) -> Rounds[None]:
        sources = dict.fromkeys(self.carries[cell].source if cell in self.carries else cell for cell in cells)
        # A later phase leaves the ladder's tuning as its verdicts saw it.
        phase = self._arms[cells[0]].phase
        tuned = [cell for cell in sources if cell in self._searches and self._arms[cell].phase == phase]
        trials = [Trial(cell, "tune", seed, setting) for cell in tuned for setting in self._searches[cell].refinement()]
        self._tell(trials, (yield Round("refine", trials, runs_to_next_look)))
        self._carry_rates()

    def _add_seeds(self, cells: Sequence[Cell], places: range) -> Rounds[None]:
        rungs = {rung for rung, _ in cells}
        stages: dict[Cell, Stage] = dict.fromkeys(cells, "confirm")
        stages |= {arm.cell: "worth" for arm in self.plan.budgets if arm.rung in rungs}
        # Seed by seed, so that the arms share whatever else the machine is doing.
        trials = [
            Trial(cell, stage, self._arms[cell].seeds[place], self.cells[cell].setting)
            for place in places
            for cell, stage in stages.items()
            if place < len(self._arms[cell].seeds)
        ]
        outcomes = yield Round("confirm", trials, places=places)
        for trial in trials:
            self.cells[trial.cell].trials.append(trial)
            self.cells[trial.cell].outcomes.append(outcomes[trial])

    def _open_ledgers(self) -> None:
        """A predicted rung is judged apart from the ladder, with an error rate of its own."""
        for phase in self.plan.phases:
            self.ledgers[phase] = Ledger(self.plan, self.plan.contrasts(phase, self.screened_out))


def first_trials(plan: Plan) -> list[Trial]:
    trials: list[Trial] = []
    Protocol(plan).follow(lambda first: trials.extend(first.trials))
    return trials
