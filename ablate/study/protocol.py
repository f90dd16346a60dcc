"""The protocol: a pure function from the results so far to the next runs.

It tunes the baselines and then the other arms, screens them if asked to, and confirms on fresh seeds, look by
look. It reads no file and no clock, so the same results lead to the same runs wherever a sweep goes on.
"""

import math
import statistics
from collections.abc import Callable, Sequence

from ablate.analysis.contrasts import Cell, contrasts_of
from ablate.analysis.evidence import Evidence
from ablate.analysis.fits import Observation, Setting
from ablate.analysis.ledger import Ledger
from ablate.analysis.looks import REFINE_AFTER, looks_up_to, refinements_before
from ablate.analysis.metrics import LOSSES, METRICS
from ablate.records.sweep_folder import Arm, Ending, SweepRecord
from ablate.study import first_rule
from ablate.study.searches import search_for
from ablate.study.trials import SCREENING_SEEDS, TUNING_SEED, Results, Round, Rounds, Trial


class Protocol:
    """One pass through a sweep. `ledger` and `screening` say what it has found so far."""

    def __init__(self, sweep: SweepRecord, on_look: Callable[[Ledger, int], object] = lambda *_: None) -> None:
        self.sweep, self.on_look = sweep, on_look
        self.metric = METRICS[sweep.metric or sweep.loss]
        self.screening: dict[str, float | None] = {}  # each arm's score against the baseline, best first
        self.ledger = self._new_ledger()
        self._arms = {(arm.rung, arm.name): arm for arm in sweep.arms}
        self._searches = {cell: search for cell, arm in self._arms.items() if (search := search_for(arm, sweep))}
        self._cells = {cell: Evidence() for cell in self._arms}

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
        yield from self._tune()
        if self.sweep.screen:
            yield from self._screen(self.sweep.screen)
        return (yield from self._confirm())

    def _tune(self) -> Rounds[None]:
        """An arm that starts from its baseline's best rate waits until the baseline has found it."""
        searching, title = dict(self._searches), "Tuning."
        baselines = {arm.rung: cell for cell, arm in self._arms.items() if arm.baseline}
        while searching:
            trials = []
            for cell, search in list(searching.items()):
                arm, baseline = self._arms[cell], baselines[cell[0]]
                if arm.search and arm.search.follows_baseline and baseline in searching:
                    continue
                start = self._searches[baseline].best_rate if baseline in self._searches else None
                settings = [] if self._cells[baseline].obstacle else search.ask(start)
                trials += [Trial(cell, "tune", TUNING_SEED, setting) for setting in settings]
                if not settings:
                    del searching[cell]
                    self._settle(cell)
            # Setting by setting, so that runs which start together compile different graphs.
            self._tell(trials, (yield Round(title, sorted(trials, key=lambda trial: trial.setting))))
            searching = {cell: search for cell, search in searching.items() if not self._cells[cell].obstacle}
            title = "Tuning goes on."

    def _tell(self, trials: Sequence[Trial], results: Results) -> None:
        for cell in dict.fromkeys(trial.cell for trial in trials):
            own = {trial: outcome for trial in trials if trial.cell == cell and (outcome := results[trial])}
            if len(own) < sum(trial.cell == cell for trial in trials):
                self._cells[cell].obstacle = f"the tuning of {cell[1]} has not finished"
            else:
                self._searches[cell].tell([Observation(trial.seed, trial.setting, own[trial].loss) for trial in own])
                self._cells[cell].fit = self._searches[cell].fit

    def _settle(self, cell: Cell) -> None:
        fit = self._cells[cell].fit
        if fit is None:
            self._cells[cell].obstacle = f"the tuning of {cell[1]} has not finished"
        elif fit.best is None:
            self._cells[cell].obstacle = f"{cell[1]} diverged at every rate that was tried"

    def _screen(self, kept: int) -> Rounds[None]:
        """Rank the arms by their tuning runs where those give the metric, and otherwise by two seeds of their own."""
        usable = [cell for cell, evidence in self._cells.items() if not evidence.obstacle]
        fits = {cell: fit for cell in usable if (fit := self._cells[cell].fit)}
        if self.sweep.loss == self.metric.name == LOSSES[0] and len(fits) == len(usable):
            scores = {cell: fit.lowest_loss for cell, fit in fits.items()}
        else:
            trials = [Trial(cell, "screen", seed, self._setting(cell)) for seed in SCREENING_SEEDS for cell in usable]
            results = yield Round("Screening.", trials)
            sign, scores = -1 if self.metric.higher_is_better else 1, dict.fromkeys(usable, 0.0)
            for trial in trials:
                value = outcome.value if (outcome := results[trial]) else None
                scores[trial.cell] += math.inf if value is None else sign * value / len(SCREENING_SEEDS)
        gaps = {}
        for name in dict.fromkeys(arm.name for arm in self.sweep.arms if not arm.baseline):
            cells = [
                (contrast.rung, contrast.baseline)
                for contrast in self.ledger.standings
                if contrast.kind == "comparison" and contrast.name == name
            ]
            gap = statistics.fmean(
                scores.get((rung, name), math.inf) - scores.get((rung, baseline), 0.0) for rung, baseline in cells
            )
            gaps[name] = gap if math.isfinite(gap) else math.inf
        ranked = sorted(gaps, key=gaps.__getitem__)
        self.screening = {name: gaps[name] if math.isfinite(gaps[name]) else None for name in ranked}
        self.ledger = self._new_ledger(screened_out=ranked[kept:])

    def _confirm(self) -> Rounds[Ending]:
        most = self.sweep.seed_count
        looks = looks_up_to(most) if self.sweep.sequential else [most]
        trained = 0
        for seeds in sorted({*looks, *(after for after in REFINE_AFTER if after < looks[-1])}):
            for contrast, standing in self.ledger.standings.items():
                if standing.is_open:
                    self.ledger.set_aside(contrast, self._cells, trained)
            cells = [cell for cell in self._arms if cell in self.ledger.open_cells]
            if not cells:
                break
            if trained in REFINE_AFTER:
                yield from self._refine(cells, TUNING_SEED + refinements_before(seeds), len(cells) * (seeds - trained))
            yield from self._add_seeds([cell for cell in cells if not self._cells[cell].obstacle], trained, seeds)
            trained = seeds
            if seeds in looks:
                self.ledger.look(seeds, self._cells)
                self.on_look(self.ledger, seeds)
        return "seeds" if self.ledger.open_cells else "decided"

    def _refine(self, cells: Sequence[Cell], seed: int, runs_to_next_look: int) -> Rounds[None]:
        tuned = [cell for cell in cells if cell in self._searches]
        trials = [Trial(cell, "tune", seed, setting) for cell in tuned for setting in self._searches[cell].refinement()]
        self._tell(trials, (yield Round("Refining the tuning.", trials, runs_to_next_look)))

    def _add_seeds(self, cells: Sequence[Cell], trained: int, seeds: int) -> Rounds[None]:
        # Seed by seed, so that the arms share whatever else the machine is doing.
        trials = [
            Trial(cell, "confirm", self._arms[cell].seeds[index], self._setting(cell))
            for index in range(trained, seeds)
            for cell in cells
        ]
        settings = "".join(_described(self._arms[cell], self._setting(cell)) for cell in cells)
        results = yield Round(f"Confirming on seeds {trained + 1} to {seeds}{settings}.", trials)
        for trial in trials:
            self._cells[trial.cell].outcomes.append(results[trial])
            self._cells[trial.cell].settings.append(trial.setting)

    def _setting(self, cell: Cell) -> Setting:
        fit = self._cells[cell].fit
        return (fit.best or ()) if fit else ()

    def _new_ledger(self, screened_out: Sequence[str] = ()) -> Ledger:
        return Ledger(contrasts_of(self.sweep, screened_out), self.metric, self.sweep.margin, self.sweep.sequential)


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
