"""Running a study: the protocol says what to train next, until it says that nothing is left."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import cycle, islice
from pathlib import Path

from ablate.analysis.evidence import Outcome
from ablate.analysis.ledger import Ledger
from ablate.analysis.metrics import LOSSES
from ablate.analysis.prediction import predict
from ablate.analysis.worth import has_curve
from ablate.config.overrides import quote_text
from ablate.config.planner import Planner
from ablate.errors import Interrupted, UsageError
from ablate.execute.executors import Executor
from ablate.records.sweep_folder import Arm, readable_sweeps
from ablate.report.terminal import look_table
from ablate.study.driver import Concluded, Driver, Wanted, driving
from ablate.study.file import SweepFile
from ablate.study.home import is_named_alike
from ablate.study.plan import Study
from ablate.study.protocol import Protocol, first_round, follow
from ablate.study.run_lengths import RunLengths
from ablate.study.trials import Results, Round, Trial
from ablate.terminal import console, counted

log = logging.getLogger(__name__)


def open_study(planner: Planner, path: Path, file: SweepFile, arguments: Sequence[str]) -> Study:
    """A sweep that an earlier release stored goes on as that release planned it. Any other is planned anew."""
    with suppress(UsageError):  # planning it anew reports the mistake
        base = planner.spec([*map(quote_text, file.base), *arguments])
        is_of_today = file.worth or file.predict or (file.tune and file.tune.transfers)
        for _, stored in readable_sweeps(base.root) if not is_of_today else ():
            is_earlier = stored.rule == 1 or stored.plan == 1
            if is_earlier and is_named_alike(stored, base.wandb.group or path.stem):
                with suppress(UsageError):
                    study = Study(planner, path, file, arguments, begun=stored)
                    if stored.seed_count <= file.seed_count and study.is_same_question(stored):
                        return study
    return Study(planner, path, file, arguments)


def run_study(study: Study, executor: Executor, command: str) -> Concluded:
    """Each round follows from the stored results of those before it, so the same command resumes anywhere."""
    record = study.record(command)
    opening = first_round(record)
    first = [study.wanted(trial) for trial in opening.trials] if opening else []
    with driving(executor, record, study.base, first, study.is_same_question) as driver:
        protocol = Protocol(record, _show_look, lambda phase: _store_predictions(driver, protocol, study, phase))
        record.ending = follow(protocol, _Rounds(study, driver, protocol).train)
        record.screening = protocol.screening
        if has_curve(record) and protocol.metric.name in LOSSES and record.has_searches:
            driver.save()
            driver.time_steps(list(_pairs_to_time(study, protocol)))
        return driver.conclude()


def _store_predictions(driver: Driver, protocol: Protocol, study: Study, phase: str) -> None:
    """One that stood when its rung began to train is kept, whatever the ladder has gained since."""
    rungs = {arm.rung for arm in driver.record.arms if arm.phase == phase}
    has_begun = driver.has_runs_like([planned.job for planned in study.arms if planned.arm.phase == phase])
    stored = driver.folder.predictions()
    if has_begun and any(prediction.rung in rungs for prediction in stored):
        return
    driver.record.screening = protocol.screening
    made = predict(driver.record, phase, protocol.values)
    for prediction in made:
        prediction.made = datetime.now(UTC).isoformat(timespec="seconds")
        prediction.is_blind = not has_begun
    driver.folder.write_predictions([prediction for prediction in stored if prediction.rung not in rungs] + made)
    log.info(f"The predictions for {phase} are stored in {driver.folder.path}.")


def _pairs_to_time(study: Study, protocol: Protocol) -> Iterator[tuple[Wanted, Wanted]]:
    """Each arm's run on its first seed, with the baseline's."""
    firsts = {}
    for arm in (planned.arm for planned in study.arms):
        evidence = protocol.cells[arm.cell]
        if evidence.outcomes and evidence.outcomes[0] and evidence.outcomes[0].loss is not None:
            firsts[arm.cell] = study.wanted(Trial(arm.cell, "confirm", arm.seeds[0], evidence.settings[0]))
    baselines = {run.arm.rung: run for run in firsts.values() if run.arm.baseline}
    for run in firsts.values():
        if not run.arm.baseline and run.arm.rung in baselines:
            yield run, baselines[run.arm.rung]


def _show_look(ledger: Ledger, seeds: int) -> None:
    if ledger.sequential:
        console.print(look_table(ledger, seeds), end="\n\n")


class _Rounds:
    """Trains the protocol's rounds, for as long as the budget of time lasts."""

    def __init__(self, study: Study, driver: Driver, protocol: Protocol) -> None:
        self.study, self.driver, self.protocol = study, driver, protocol
        self._lengths = RunLengths()
        self._last_round: list[Arm] = []

    def train(self, current: Round) -> Results | None:
        record = self.driver.record
        wanted = [self.study.wanted(trial) for trial in current.trials]
        untrained = [run.arm for run in self.driver.untrained(wanted)]
        if untrained and record.most_seconds:
            # The runs that follow this round are taken to be like those of the round before it.
            ahead = [*untrained, *islice(cycle(self._last_round), current.runs_to_next_look)]
            pace = record.seconds / max(1, record.trained_runs)
            seconds_needed = record.seconds + pace * self._lengths.in_usual_runs(ahead)
            if seconds_needed > record.most_seconds:
                log.info(
                    f"The next {counted(len(ahead), 'run')} would go past the budget. "
                    f"With budget={math.ceil(seconds_needed / 60)}m or more, the same command goes on."
                )
                return None
        if untrained:
            log.info(current.title)
        record.screening = self.protocol.screening
        began = time.monotonic()
        try:
            records = self.driver.run(wanted)
        except (Interrupted, KeyboardInterrupt):
            record.seconds += time.monotonic() - began
            self.driver.save()
            raise
        if untrained:
            record.seconds += time.monotonic() - began
            record.trained_runs += len(untrained)
        self._last_round = [run.arm for run in wanted]
        for arm, of_run in zip(self._last_round, records, strict=True):
            self._lengths.note(arm, of_run)
        return {
            trial: Outcome.of(record, self.protocol.metric)
            for trial, record in zip(current.trials, records, strict=True)
        }
