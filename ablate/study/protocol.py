"""The protocol: a pure function from the results so far to the next runs.

It tunes the baselines and then the other arms, screens them if asked to, and confirms on fresh seeds, look by
look. It reads no file and no clock, so the same results lead to the same runs wherever a sweep goes on.
"""

import math
import statistics
from collections.abc import Callable, Sequence

from ablate.analysis.contrasts import Cell, contrasts_of
from ablate.analysis.evidence import Evidence
from ablate.analysis.fits import Fit, Observation, Setting
from ablate.analysis.ledger import Ledger
from ablate.analysis.looks import REFINE_AFTER, looks_up_to, refinements_before
from ablate.analysis.metrics import LOSSES, METRICS
from ablate.analysis.transfer import CarriedFit, Carry, best_rate, carry_to
from ablate.records.sweep_folder import Arm, Ending, Stage, SweepRecord
from ablate.study import first_rule
from ablate.study.searches import search_for
from ablate.study.trials import SCREENING_SEEDS, TUNING_SEED, Results, Round, Rounds, Trial


class Protocol:
    """One pass through a sweep. `ledgers`, `cells` and `screening` say what it has found so far."""

    def __init__(
        self,
        sweep: SweepRecord,
        on_look: Callable[[Ledger, int], object] = lambda *_: None,
        before_predicted: Callable[[str], object] = lambda phase: None,
    ) -> None:
        """`before_predicted` is called with the name of each predicted rung, before any of its runs is asked for."""
        self.sweep, self.on_look, self.before_predicted = sweep, on_look, before_predicted
        self.metric = METRICS[sweep.metric or sweep.loss]
        self.screening: dict[str, float | None] = {}  # each arm's score against the baseline, best first
        self.ledgers = {"": self._new_ledger("")}  # by phase
        self._arms = {arm.cell: arm for arm in [*sweep.arms, *sweep.budgets]}
        self._first_fits: dict[Cell, Fit | None] = {}
        self._carries: dict[Cell, Carry] = {}
        self._searches = {cell: search for cell, arm in self._arms.items() if (search := search_for(arm, sweep))}
        self.cells = {cell: Evidence() for cell in self._arms}

    def rounds(self) -> Rounds[Ending]:
        """Yields each round, and is to be sent its results. It stops before a look that the budget cannot pay for."""
        rounds, runs = self._all_rounds(), 0
        try:
            current = next(rounds)
            while True:
                runs += len(current.trials)
                if self.sweep.most_runs and runs + current.runs_to_next_look > self.sweep.most_runs:
                    return "budget"
                current = rounds.send((yield current) if current.trials else {})
        except StopIteration as end:
            ending: Ending = end.value
            return ending

    def _all_rounds(self) -> Rounds[Ending]:
        if self.sweep.metric == "sensitivity":
            yield first_rule.stress_round(self.sweep)
            return "seeds"
        if self.sweep.rule == 1:
            yield from first_rule.rounds(self.sweep)
            return "seeds"
        endings = []
        for phase in self.sweep.phases:
            if phase:
                self.before_predicted(phase)
                self.ledgers[phase] = self._new_ledger(phase)
            yield from self._tune(phase)
            if self.sweep.screen and not phase:
                yield from self._screen(self.sweep.screen)
            endings.append((yield from self._confirm(self.ledgers[phase])))
        return "seeds" if "seeds" in endings else "decided"

    @property
    def values(self) -> dict[Cell, list[float | None]]:
        """Each arm's confirmation runs, by the metric."""
        return {
            cell: [outcome and outcome.value for outcome in evidence.outcomes] for cell, evidence in self.cells.items()
        }

    @property
    def screened_out(self) -> list[str]:
        return list(self.screening)[self.sweep.screen :]

    def _tune(self, phase: str) -> Rounds[None]:
        """An arm that starts from another's best rate, or takes it, waits until that one has found it."""
        arms = [arm for arm in self._arms.values() if arm.phase == phase and arm.name not in self.screened_out]
        searching = {arm.cell: self._searches[arm.cell] for arm in arms if arm.cell in self._searches}
        title = "Tuning."
        baselines = {arm.rung: arm.cell for arm in self.sweep.arms if arm.baseline}
        while searching:
            trials = []
            for cell, search in list(searching.items()):
                arm, baseline = self._arms[cell], baselines[cell[0]]
                assert arm.search is not None
                if arm.search.follows_baseline and (arm.search.source or baseline) in searching:
                    continue
                if carry := carry_to(cell, self._arms, self._first_fits.get):
                    self._carries[cell] = carry
                    self._carry_rates()
                    del self._searches[cell]
                settings = [] if carry or self.cells[baseline].obstacle else search.ask(self._start(arm, baseline))
                trials += [Trial(cell, "tune", TUNING_SEED, setting) for setting in settings]
                if not settings:
                    del searching[cell]
                    self._settle(cell)
            # Setting by setting, so that runs which start together compile different graphs.
            self._tell(trials, (yield Round(title, sorted(trials, key=lambda trial: trial.setting))))
            searching = {cell: search for cell, search in searching.items() if not self.cells[cell].obstacle}
            title = "Tuning goes on."

    def _start(self, arm: Arm, baseline: Cell) -> float | None:
        """The rate that an arm's search starts from, if it follows another's."""
        if arm.search and arm.search.source:
            return best_rate(self.cells[arm.search.source].fit)
        if baseline in self._searches:
            return self._searches[baseline].best_rate
        return best_rate(self.cells[baseline].fit)

    def _carry_rates(self) -> None:
        for cell, carry in self._carries.items():
            fit = self.cells[carry.source].fit
            self.cells[cell].fit = fit and CarriedFit(fit, carry.drift)

    def _tell(self, trials: Sequence[Trial], results: Results) -> None:
        for cell in dict.fromkeys(trial.cell for trial in trials):
            outcomes = {trial: outcome for trial in trials if trial.cell == cell and (outcome := results[trial])}
            if len(outcomes) < sum(trial.cell == cell for trial in trials):
                self.cells[cell].obstacle = f"the tuning of {cell[1]} has not finished"
            else:
                self._searches[cell].tell(
                    [Observation(trial.seed, trial.setting, outcomes[trial].loss) for trial in outcomes]
                )
                self.cells[cell].fit = self._searches[cell].fit

    def _settle(self, cell: Cell) -> None:
        fit = self._first_fits[cell] = self.cells[cell].fit
        if fit is None:
            self.cells[cell].obstacle = f"the tuning of {cell[1]} has not finished"
        elif fit.best is None:
            self.cells[cell].obstacle = f"{cell[1]} diverged at every learning rate that was tried"

    def _screen(self, kept: int) -> Rounds[None]:
        """Rank the arms by their tuning runs where those give the metric, and otherwise by two seeds of their own."""
        usable = [arm.cell for arm in self.sweep.arms if not arm.predicted and not self.cells[arm.cell].obstacle]
        fits = {cell: fit for cell in usable if (fit := self.cells[cell].fit)}
        if self.sweep.loss == self.metric.name == LOSSES[0] and len(fits) == len(usable):
            scores = {cell: fit.lowest_loss for cell, fit in fits.items()}
        else:
            trials = [Trial(cell, "screen", seed, self._setting(cell)) for seed in SCREENING_SEEDS for cell in usable]
            results = yield Round("Screening.", trials)
            sign = -1 if self.metric.higher_is_better else 1
            scores = dict.fromkeys(usable, 0.0)
            for trial in trials:
                value = outcome.value if (outcome := results[trial]) else None
                scores[trial.cell] += math.inf if value is None else sign * value / len(SCREENING_SEEDS)
        gaps = {}
        for name in dict.fromkeys(arm.name for arm in self.sweep.arms if not arm.baseline):
            cells = [
                (contrast.rung, contrast.baseline)
                for contrast in self.ledgers[""].standings
                if contrast.kind == "comparison" and contrast.name == name
            ]
            gap = statistics.fmean(
                scores.get((rung, name), math.inf) - scores.get((rung, baseline), 0.0) for rung, baseline in cells
            )
            gaps[name] = gap if math.isfinite(gap) else math.inf
        ranked = sorted(gaps, key=gaps.__getitem__)
        self.screening = {name: gaps[name] if math.isfinite(gaps[name]) else None for name in ranked}
        self.ledgers[""] = self._new_ledger("")

    def _confirm(self, ledger: Ledger) -> Rounds[Ending]:
        most = self.sweep.seed_count
        looks = looks_up_to(most) if self.sweep.sequential else [most]
        trained = 0
        for seeds in sorted({*looks, *(after for after in REFINE_AFTER if after < looks[-1])}):
            for contrast, standing in ledger.standings.items():
                if standing.is_open:
                    ledger.set_aside(contrast, self.cells, trained)
            cells = [cell for cell in self._arms if cell in ledger.open_cells]
            if not cells:
                break
            if trained in REFINE_AFTER:
                yield from self._refine(cells, TUNING_SEED + refinements_before(seeds), len(cells) * (seeds - trained))
            yield from self._add_seeds([cell for cell in cells if not self.cells[cell].obstacle], trained, seeds)
            trained = seeds
            if seeds in looks:
                ledger.look(seeds, self.cells)
                self.on_look(ledger, seeds)
        return "seeds" if ledger.open_cells else "decided"

    def _refine(self, cells: Sequence[Cell], seed: int, runs_to_next_look: int) -> Rounds[None]:
        sources = dict.fromkeys(self._carries[cell].source if cell in self._carries else cell for cell in cells)
        # A later phase leaves the ladder's tuning as its verdicts saw it.
        tuned = [
            cell for cell in sources if cell in self._searches and self._arms[cell].phase == self._arms[cells[0]].phase
        ]
        trials = [Trial(cell, "tune", seed, setting) for cell in tuned for setting in self._searches[cell].refinement()]
        self._tell(trials, (yield Round("Refining the tuning.", trials, runs_to_next_look)))
        self._carry_rates()

    def _add_seeds(self, cells: Sequence[Cell], trained: int, seeds: int) -> Rounds[None]:
        stages: dict[Cell, Stage] = dict.fromkeys(cells, "confirm")
        stages |= {arm.cell: "worth" for arm in self.sweep.budgets if any(rung == arm.rung for rung, _ in cells)}
        # Seed by seed, so that the arms share whatever else the machine is doing.
        trials = [
            Trial(cell, stage, self._arms[cell].seeds[index], self._setting(cell))
            for index in range(trained, seeds)
            for cell, stage in stages.items()
            if index < len(self._arms[cell].seeds)
        ]
        settings = "".join(_described(self._arms[cell], self._setting(cell)) for cell in cells)
        results = yield Round(f"Confirming on seeds {trained + 1} to {seeds}{settings}.", trials)
        for trial in trials:
            self.cells[trial.cell].outcomes.append(results[trial])
            self.cells[trial.cell].settings.append(trial.setting)

    def _setting(self, cell: Cell) -> Setting:
        fit = self.cells[cell].fit
        return (fit.best or ()) if fit else ()

    def _new_ledger(self, phase: str) -> Ledger:
        contrasts = contrasts_of(self.sweep, self.screened_out, phase)
        return Ledger(contrasts, self.metric, self.sweep.margin, self.sweep.sequential)


def follow(protocol: Protocol, results_of: Callable[[Round], Results | None]) -> Ending:
    """Take a protocol to its end. `results_of` answers each round, or gives None where the budget of time ends."""
    rounds = protocol.rounds()
    try:
        current = next(rounds)
        while (results := results_of(current)) is not None:
            current = rounds.send(results)
    except StopIteration as end:
        ending: Ending = end.value
        return ending
    return "budget"


def first_round(sweep: SweepRecord) -> Round | None:
    return next(Protocol(sweep).rounds(), None)


def _described(arm: Arm, setting: Setting) -> str:
    if not setting:
        return ""
    values = f"{setting[0][1]:g}" if len(setting) == 1 else " ".join(f"{key}={value:g}" for key, value in setting)
    return f"; {arm.label} at {values}"
