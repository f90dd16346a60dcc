"""Running a study: the protocol says what to train next, until it says that nothing is left."""

import logging

from ablate.execute.executors import Executor
from ablate.records.run import RunRecord
from ablate.study.driver import driving
from ablate.study.plan import Study
from ablate.study.protocol import Trial, next_round

log = logging.getLogger(__name__)


def run_study(study: Study, executor: Executor, command: str) -> None:
    """Each round follows from the stored results of those before it, so the same command resumes anywhere."""
    record = study.record(command)
    results: dict[Trial, RunRecord | None] = {}
    current = next_round(record, results)
    first = [study.wanted(trial) for trial in current.trials] if current else []
    with driving(executor, record, study.base, first, study.is_same_question) as driver:
        while current:
            log.info(current.title)
            records = driver.run([study.wanted(trial) for trial in current.trials])
            results.update(zip(current.trials, records, strict=True))
            current = next_round(record, results)
        driver.conclude()
