"""Running a study: the protocol says what to train next, until it says that nothing is left."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ablate.analysis.evidence import Outcome
from ablate.analysis.ledger import Ledger
from ablate.config.overrides import quote_text
from ablate.config.planner import Planner
from ablate.errors import Interrupted, UsageError
from ablate.execute.executors import Executor
from ablate.records.sweep_folder import readable_sweeps
from ablate.report.terminal import look_table
from ablate.study.driver import Driver, driving
from ablate.study.file import SweepFile
from ablate.study.home import is_named_alike
from ablate.study.plan import Study
from ablate.study.protocol import Protocol, first_round, follow
from ablate.study.trials import Results, Round
from ablate.terminal import console, counted

log = logging.getLogger(__name__)


def open_study(planner: Planner, path: Path, file: SweepFile, arguments: Sequence[str]) -> Study:
    """A sweep that was stored under the first rule goes on under it. Any other is planned anew."""
    with suppress(UsageError):  # planning it anew reports the mistake
        base = planner.spec([*map(quote_text, file.base), *arguments])
        for _, stored in readable_sweeps(base.root):
            if stored.rule == 1 and is_named_alike(stored, base.wandb.group or path.stem):
                with suppress(UsageError):
                    study = Study(planner, path, file, arguments, begun=stored)
                    if stored.seed_count <= file.seed_count and study.is_same_question(stored):
                        return study
    return Study(planner, path, file, arguments)


def run_study(study: Study, executor: Executor, command: str) -> None:
    """Each round follows from the stored results of those before it, so the same command resumes anywhere."""
    record = study.record(command)
    opening = first_round(record)
    first = [study.wanted(trial) for trial in opening.trials] if opening else []
    with driving(executor, record, study.base, first, study.is_same_question) as driver:
        protocol = Protocol(record, on_look=_show_look)
        record.ending = follow(protocol, _Rounds(study, driver, protocol).train)
        record.screening = protocol.screening
        driver.conclude()


def _show_look(ledger: Ledger, seeds: int) -> None:
    if ledger.sequential:
        console.print(look_table(ledger, seeds), end="\n\n")


class _Rounds:
    """Trains the protocol's rounds, for as long as the budget of time lasts."""

    def __init__(self, study: Study, driver: Driver, protocol: Protocol) -> None:
        self.study, self.driver, self.protocol = study, driver, protocol

    def train(self, current: Round) -> Results | None:
        record = self.driver.record
        wanted = [self.study.wanted(trial) for trial in current.trials]
        untrained = self.driver.count_untrained(wanted)
        if untrained and record.most_seconds:
            pace = record.seconds / max(1, record.trained_runs)
            if record.seconds + pace * (untrained + current.runs_to_next_look) > record.most_seconds:
                log.info(f"The next {counted(untrained, 'run')} would go past the budget.")
                return None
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
            record.trained_runs += untrained
        return {
            trial: Outcome.of(own, self.protocol.metric) for trial, own in zip(current.trials, records, strict=True)
        }
