"""Where a job stands in an output folder: which stored run answers it, and why the others do not."""

import math
from dataclasses import dataclass, field
from typing import Any

from ablate.jobs.job import Job
from ablate.jobs.numerics import why_stale
from ablate.measures.taking import unmeasured
from ablate.records.run import RunFolder, RunRecord
from ablate.records.store import Found, Store
from ablate.spec import show
from ablate.training.runtime import agreed_precision


@dataclass(frozen=True)
class Standing:
    found: Found | None = None  # the run to skip, measure or resume
    is_done: bool = False
    passed_over: RunFolder | None = None  # where none is found, the nearest run that will not do
    stale: list[str] = field(default_factory=list)  # why the one or the other is stale
    lacks: list[str] = field(default_factory=list)  # how the run that is passed over falls short of the job

    @property
    def notice(self) -> str | None:
        """What to tell the user, if anything."""
        if self.found and self.stale:
            return f"{self.found[0].path} is stale, and is reused: {'; '.join(self.stale)}."
        if self.passed_over and self.stale:
            return (
                f"{self.passed_over.path} is stale: {'; '.join(self.stale)}. It is kept, and the run is trained "
                "anew beside it. stale=reuse would accept it."
            )
        if self.passed_over:
            return f"{self.passed_over.path} {' and '.join(self.lacks)}. It is kept, and trained again beside it."
        return None


def look_up(job: Job, store: Store) -> Standing:
    usable, unusable = [], []
    for folder, record in store.siblings(job.hash):
        stale = why_stale(job.spec, record) + _miscounted_bytes(job, record)
        if stale and job.spec.stale != "reuse":
            unusable.append(Standing(passed_over=folder, stale=stale))
        elif lacks := _shortfalls(job, folder, record):
            unusable.insert(0, Standing(passed_over=folder, lacks=lacks))
        else:
            rank = record.done, not stale, not record.repeats
            usable.append((rank, Standing((folder, record), record.done and not unmeasured(job, record), stale=stale)))
    if usable:
        return max(usable, key=lambda ranked: ranked[0])[1]
    return unusable[0] if unusable else Standing()


def _miscounted_bytes(job: Job, record: RunRecord) -> list[str]:
    """A finished run's bits per byte can be compared only with those of runs that counted the same bytes."""
    stored, now = record.val_tokens_per_byte, job.corpus.val_tokens_per_byte
    if record.status == "finished" and stored and now and not math.isclose(stored, now):
        return [f"its bits per byte rest on a count of the validation text's bytes that is {now / stored - 1:+.2%} off"]
    return []


def _shortfalls(job: Job, folder: RunFolder, record: RunRecord) -> list[str]:
    precision = agreed_precision(job)
    if precision and record.precision != precision:
        return [f"is in {record.precision}, where this sweep is in {precision}"]
    if not record.done:
        return []
    return [f"was trained with {setting}" for setting in recorded_less(job, folder)]


def recorded_less(job: Job, folder: RunFolder) -> list[str]:
    """The stored run's settings under which it recorded less than the job asks for."""
    asked, stored = job.spec.train, folder.config()["train"]
    keys = [key for key in ("probe_every", "eval_every") if not _covers(stored[key], getattr(asked, key), asked.steps)]
    if asked.probe_every and not stored["probe_every"] and "probe_every" not in keys:
        keys.append("probe_every")  # even a period longer than the run has probes, at its first steps and its last
    if asked.keep_checkpoints:
        if _how_many(stored["keep_checkpoints"]) < _how_many(asked.keep_checkpoints):
            keys.append("keep_checkpoints")
        elif not _covers(stored["checkpoint_every"], asked.checkpoint_every, asked.steps):
            keys.append("checkpoint_every")
    return [f"train.{key}={show(stored[key])}" for key in keys]


def _covers(stored_every: int | None, asked_every: int | None, steps: int) -> bool:
    """Whether each step that the one period asks for, besides the last, is a step of the other."""
    if asked_every is None or asked_every >= steps:
        return True
    return stored_every is not None and asked_every % stored_every == 0


def _how_many(keep: Any) -> float:
    return float("inf") if keep == "all" else float(keep)
