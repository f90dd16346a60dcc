"""The measures that are taken of a finished run, and go to its folder; and what a run needs for each metric."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load_file

from ablate.data.scored_tasks import ScoredTask, ValSet
from ablate.errors import UsageError
from ablate.jobs.job import Job
from ablate.measures import long_context, scores
from ablate.measures.likelihoods import Reader
from ablate.measures.timing import CannotReplay, time_decoding, time_steps
from ablate.model.architecture import Architecture
from ablate.model.transformer import Transformer
from ablate.store.measures import spike_window
from ablate.store.metrics import Need
from ablate.store.run import Curve, RunFolder, RunRecord, StepTimes, finite
from ablate.terminal import warn_once
from ablate.training.device.kernel_check import checked_kernel
from ablate.training.device.runtime import Runtime

log = logging.getLogger(__name__)

_MOST_DECODED_TOKENS = 32_768  # in the batch that `measure=[decode]` times

Curves = dict[str, Curve]


@dataclass(frozen=True)
class Measure:
    """An option of `measure=`."""

    metrics: tuple[str, ...]  # what it adds to the record's `measures`
    check: Callable[[Job], None]  # refuses, before any training, a job that lacks what it needs
    take: Callable[[Job, Runtime, RunFolder, RunRecord], Curves]


def _check_long_context(job: Job) -> None:
    long_context.check_enough_text(job.corpus, job.architecture, long_context.TIMES)


def _take_long_context(job: Job, runtime: Runtime, folder: RunFolder, record: RunRecord) -> Curves:
    return {"none": evaluate_long(job, runtime, folder, record, long_context.TIMES, "none")}


def _take_decoding(job: Job, runtime: Runtime, folder: RunFolder, record: RunRecord) -> Curves:
    train = job.spec.train
    model = for_decoding(_trained(job.architecture, runtime, folder, train.seq_len), runtime)
    batch = train.largest_micro_batch(1)
    if train.micro_batch_size == "auto":  # which differs between arms and cards
        batch = min(batch, max(1, _MOST_DECODED_TOKENS // train.seq_len))
    try:
        speed = time_decoding(model, batch, train.seq_len)
        record.measures |= {metric: getattr(speed, metric) for metric in MEASURES["decode"].metrics}
    except CannotReplay as error:
        log.warning(str(error))
        record.measures |= dict.fromkeys(MEASURES["decode"].metrics)
    folder.write_record(record)
    return {}


MEASURES = {
    "long_context": Measure(("long_context_loss",), _check_long_context, _take_long_context),
    "decode": Measure(("decode_tokens_per_s", "prefill_tokens_per_s"), lambda job: None, _take_decoding),
}


def measure_giving(metric: str) -> str | None:
    """What `measure=` must hold for a run to have this metric."""
    return next((name for name, measure in MEASURES.items() if metric in measure.metrics), None)


def check_measures(job: Job) -> None:
    for name in job.spec.measure:
        MEASURES[name].check(job)
    if (job.tasks or job.val_sets) and (job.corpus.task or job.corpus.codec is None):
        key = "tasks" if job.tasks else "val_sets"
        raise UsageError(f"{key} needs a model of text and its tokenizer, and {job.corpus.label} gives none.")
    if job.tasks:
        scores.check_tasks(job.tasks)


def unmeasured(job: Job, record: RunRecord) -> list[str]:
    """The measures that the job asks for and its finished run lacks."""
    if record.status != "finished":
        return []
    names: list[str] = [
        name for name in dict.fromkeys(job.spec.measure) if MEASURES[name].metrics[0] not in record.measures
    ]
    names += map(scores.name_of, _unscored(job, record))
    if job.timed_against and job.timed_against.hash not in record.step_times:
        names.append("its step beside the baseline's")
    return names


def _unscored(job: Job, record: RunRecord) -> list[ScoredTask | ValSet]:
    asked: list[ScoredTask | ValSet] = [*job.val_sets, *job.tasks]
    return [measure for measure in asked if record.scored_on.get(scores.name_of(measure)) != measure.hash]


def take_measures(job: Job, runtime: Runtime, folder: RunFolder, record: RunRecord) -> Curves:
    curves: Curves = {}
    missing = unmeasured(job, record)
    log.info(f"Measuring {', '.join(name.replace('long_context', 'long context') for name in missing)}.")
    for name in missing:
        if name in MEASURES:
            curves |= MEASURES[name].take(job, runtime, folder, record)
    for scored in _unscored(job, record):
        scores.keep(record, scored, score_run(job, runtime, folder, scored))
        folder.write_record(record)
    if job.timed_against and job.timed_against.hash not in record.step_times:
        record.step_times[job.timed_against.hash] = _step_times(job, job.timed_against, runtime, record)
        folder.write_record(record)
    return curves


def score_run(
    job: Job, runtime: Runtime, folder: RunFolder, scored: ScoredTask | ValSet, limit: int | None = None
) -> scores.Scores:
    """`limit` is the most questions to take of a task."""
    if job.corpus.codec is None:
        raise UsageError(f"{folder.path} has no tokenizer, so there is no way from text to its tokens.")
    model = _trained(job.architecture, runtime, folder, job.spec.train.seq_len)
    with runtime.autocast():
        if isinstance(scored, ValSet):
            return scores.score_val_set(model, job.corpus.codec, scored)
        return scores.score_task(Reader(model, job.corpus.codec, as_published=False), scored, limit)


def _step_times(job: Job, baseline: Job, runtime: Runtime, record: RunRecord) -> StepTimes:
    try:
        return time_steps(job, baseline, replace(runtime, compile=record.compile), record.seconds)
    except (torch.OutOfMemoryError, UsageError) as error:
        log.warning(f"The step is not timed, since it cannot run beside the baseline's on one device: {error}")
        return StepTimes(device_name=runtime.device_name, own=[], rival=[])


def evaluate_long(job: Job, runtime: Runtime, folder: RunFolder, record: RunRecord, times: int, rope: str) -> Curve:
    architecture = long_context.rescaled(job.architecture, rope, times)
    model = _trained(architecture, runtime, folder, long_context.reach(architecture, times))
    with runtime.autocast():
        curve = long_context.evaluate(model, job.corpus, times)
    curve.y = [finite(value) for value in curve.y]
    evaluations = folder.evaluations()
    evaluations.curves[curve_name(rope, times)] = curve
    folder.write_evaluations(evaluations)
    if (rope, times) == ("none", long_context.TIMES):
        record.measures["long_context_loss"] = finite(curve.beyond)
        folder.write_record(record)
    return curve


def curve_name(rope: str, times: int) -> str:
    return rope if times == long_context.TIMES else f"{rope}_{times}x"


def for_decoding(model: Transformer, runtime: Runtime) -> Transformer:
    """The model with its weights in the precision, as it is served. Autocast would convert them for every token."""
    return model.to(runtime.device, runtime.dtype).eval()


def _trained(architecture: Architecture, runtime: Runtime, folder: RunFolder, length: int) -> Transformer:
    kernel, notices = checked_kernel(architecture, runtime.device, runtime.precision, wanted="auto", length=length)
    warn_once(notices)
    model = Transformer(architecture, kernel)
    model.load_state_dict(load_file(folder.final_weights))
    return model.to(runtime.device).eval()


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
