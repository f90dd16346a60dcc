"""`ablate sweep --final`: seeds that no run has had, and held-out text that no run has been scored on."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

from ablate.analysis.metrics import split_score
from ablate.errors import UsageError
from ablate.jobs.job import Job
from ablate.records.configs import Columns, config_columns
from ablate.records.files import is_in_use
from ablate.records.run import RunRecord
from ablate.records.store import Store
from ablate.records.sweep_folder import Final, readable_sweeps
from ablate.study.plan import Study

_FIRST_SEED, _SEEDS_APART = 2_000_000, 10_000
_LEAST_BYTES = 1024
_BETWEEN_STRETCHES = 64  # what rounding may take of the held-out text
_NAMING_THE_DATA = ("kind", "path", "val_path", "name", "subset")
_SPLITTING_THE_DATA = ("val_fraction", "max_tokens")


def make_final(study: Study) -> None:
    """A sweep has one final judgement. Asking again resumes or repeats that one, and draws nothing new."""
    sweeps = list(readable_sweeps(study.base.root))
    for _, stored in sweeps:
        if stored.final:
            study.make_final(stored.final)
            if study.is_same_question(stored):
                return
    finals = [(folder, stored.final) for folder, stored in sweeps if stored.final]
    runs = list(_stored_runs(Store(study.base.root)))
    jobs = list({planned.job.corpus.val_hash: planned.job for planned in study.arms}.values())
    ends = [_end_of_scored_text(study, job, runs) for job in jobs]
    ends += [final.val_skip + final.val_bytes for folder, final in finals if is_in_use(folder.live_mark)]
    skip = max(ends)
    left = min((job.corpus.held_out - skip - _BETWEEN_STRETCHES for job in jobs if job.corpus.held_out), default=None)
    wanted = max(job.spec.data.val_bytes for job in jobs)
    if left is not None and left < _LEAST_BYTES:
        raise UsageError(
            "--final needs held-out text that no run has been scored on, and none is left. Name new text with "
            "data.val_path, and keep data.val_bytes under half of it."
        )
    seeds = {record.seed for record, _ in runs} | {final.first_seed for _, final in finals}
    first_seed = _free_seed(study, seeds)
    size = min(wanted, left or wanted)
    study.make_final(Final(first_seed=first_seed, val_skip=skip, val_bytes=size, caveat=_caveat(study, jobs, runs)))


def _caveat(study: Study, jobs: list[Job], runs: list[tuple[RunRecord, Columns]]) -> str:
    """Passing over what was scored works only within one held-out text."""
    if score := split_score(study.file.metric or ""):
        return f"{score[1]} is the same as before"
    for job, (_, config) in itertools.product(jobs, runs):
        for key in _SPLITTING_THE_DATA if _has_same_source(job, config) else ():
            if config.get(f"data.{key}") != getattr(job.spec.data, key, None):
                return f"earlier runs held out text by another data.{key}"
    return ""


def _has_same_source(job: Job, config: Columns) -> bool:
    return all(config.get(f"data.{key}") == getattr(job.spec.data, key, None) for key in _NAMING_THE_DATA)


def _stored_runs(store: Store) -> Iterator[tuple[RunRecord, Columns]]:
    for folder in store.folders():
        with suppress(UsageError):
            yield folder.record(), config_columns(folder)


def _end_of_scored_text(study: Study, job: Job, runs: list[tuple[RunRecord, Columns]]) -> int:
    """How far into the held-out text this sweep's tuning and any stored run have been scored."""
    data = job.spec.data
    end = data.val_skip + data.val_bytes
    scored: dict[tuple[int, int], set[str]] = {}
    for record, config in runs:
        skip = config.get("data.val_skip", 0)
        size = config["data.val_bytes"]
        if _has_same_source(job, config):
            end = max(end, skip + size)
        scored.setdefault((skip, size), set()).add(record.val_hash)
    # The same text under another path is known by its hash.
    for (skip, size), hashes in scored.items():
        if skip + size > end:
            moved = job.spec.model_copy(update={"data": data.model_copy(update={"val_skip": skip, "val_bytes": size})})
            with suppress(UsageError):
                end = skip + size if study.planner.corpus(moved).val_hash in hashes else end
    return end


def _free_seed(study: Study, taken: set[int]) -> int:
    seeds = [seed for planned in study.arms for seed in planned.arm.seeds]
    span = max(seeds) - min(seeds)
    starts = itertools.count(_FIRST_SEED, _SEEDS_APART)
    return next(start for start in starts if not any(start - span <= seed <= start + span for seed in taken))
