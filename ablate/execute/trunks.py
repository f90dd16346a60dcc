"""Runs that differ only in their length share the steps before their cooldowns (Hägele et al. 2024).

The longest trains first, and keeps a checkpoint where each shorter one's cooldown starts. A run that goes on
from there is, bit for bit, the run that it would have been alone.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ablate.execute.executors import Executor, Failures
from ablate.execute.standing import look_up
from ablate.jobs.fork import Fork
from ablate.jobs.job import Job
from ablate.records.files import remove
from ablate.records.store import Store
from ablate.terminal import counted

log = logging.getLogger(__name__)


def run_sharing_trunks(executor: Executor, jobs: Sequence[Job], store: Store) -> Failures:
    families = _families(jobs)
    if not families:
        return executor.run(jobs)
    first, waiting = {job.hash: job for job in jobs}, []
    for family in families:
        if new := [job for job in family if not _has_begun(job, store)]:
            trunk = max(
                (job for job in family if not look_up(job, store).is_done), key=lambda job: job.spec.train.steps
            )
            branches = [job for job in new if job is not trunk]
            points = tuple(job.spec.steps_before_cooldown for job in branches)
            first[trunk.hash] = replace(_branched(trunk, family, store), branch_points=points)
            waiting += [(first.pop(job.hash), family) for job in branches]
    failures = executor.run(list(first.values()))
    if waiting:
        store.refresh()
        later = [_branched(job, family, store) for job, family in waiting]
        log.info(f"Branching {counted(sum(job.fork is not None for job in later), 'cooldown')} from longer runs.")
        failures |= executor.run(later)
    store.refresh()
    for family in families:
        _drop_used_checkpoints(family, store)
    return failures


def _families(jobs: Sequence[Job]) -> list[list[Job]]:
    alike = defaultdict(list)
    for job in jobs:
        if job.spec.steps_before_cooldown > 0 and not job.fork:
            train = job.spec.train
            any_length = job.spec.model_copy(update={"train": train.model_copy(update={"steps": 1})})
            alike[replace(job, spec=any_length).hash, train.eval_every, train.probe_every].append(job)
    return [family for family in alike.values() if len(family) > 1]


def _has_begun(job: Job, store: Store) -> bool:
    found = look_up(job, store).found
    return bool(found and (found[1].done or found[0].checkpoint_steps()))


def _branched(job: Job, family: Sequence[Job], store: Store) -> Job:
    """The job as it goes on from a longer run's checkpoint, if one has been kept."""
    step = job.spec.steps_before_cooldown
    for other in family if not _has_begun(job, store) else ():
        standing = look_up(other, store)
        if other.spec.train.steps > job.spec.train.steps and standing.found and not standing.stale:
            folder, record = standing.found
            if step in folder.checkpoint_steps():
                return replace(job, fork=Fork(folder, record, step, keeps_runtime=True, is_of_trunk=True))
    return job


def _drop_used_checkpoints(family: Sequence[Job], store: Store) -> None:
    standings = [look_up(job, store) for job in family]
    if not all(standing.is_done for standing in standings):
        return
    for folder, record in filter(None, (standing.found for standing in standings)):
        if record.status == "finished" and not folder.config()["train"]["keep_checkpoints"]:
            is_kept_for_a_sign = record.first_sign_of_divergence is not None
            for job in family if not is_kept_for_a_sign else ():
                remove(folder.checkpoint(job.spec.steps_before_cooldown))
