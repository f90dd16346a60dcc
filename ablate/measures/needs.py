"""What a run must have for a metric to exist, checked before it is trained."""

from collections.abc import Callable, Iterable

from ablate.jobs.job import Job
from ablate.records.measures import Need, spike_window

# Each need's test, and the reason to give where it fails.
_NEEDS: dict[Need, tuple[Callable[[Job], object], str]] = {
    "bytes": (lambda job: job.corpus.val_bytes, "its bytes are not known"),
    "task": (lambda job: job.corpus.task, "its data is no task"),
    "text": (lambda job: not job.corpus.task, "a task is judged by its accuracy"),
    "probes": (lambda job: job.spec.train.probe_every, "it has train.probe_every=null"),
    "clipping": (lambda job: job.spec.train.grad_clip, "it does not clip"),
    "many_steps": (lambda job: spike_window(job.spec.train.steps), "a spike score takes at least 200 steps"),
    "attention_cap": (lambda job: job.spec.stability.attn_softcap, "it has no such cap"),
    "output_cap": (lambda job: job.spec.stability.logit_softcap, "it has no such cap"),
}


def unmet(needs: Iterable[Need], job: Job) -> str | None:
    """The reason that the job fails the first of these needs that it fails."""
    for need in needs:
        is_met, reason = _NEEDS[need]
        if not is_met(job):
            return reason
    return None
