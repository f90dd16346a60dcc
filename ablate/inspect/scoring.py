"""`ablate eval --tasks`: downstream scores of a run, an imported model or a published one."""

from collections.abc import Sequence

from ablate.data.scored_tasks import ScoredTask, find_task
from ablate.errors import UsageError
from ablate.jobs.opening import codec_of, open_origin
from ablate.jobs.reopening import reopened
from ablate.measures import scores
from ablate.measures.likelihoods import Reader
from ablate.measures.taking import score_run
from ablate.paths import user_path
from ablate.records.run import RunFolder
from ablate.tracking.mirror import mirror_curves
from ablate.training.runtime import runtime_for_inference


def score_on_tasks(model: str, names: Sequence[str], device: str, limit: int | None) -> dict[str, scores.Scores]:
    """A run keeps the scores of whole tasks in its record."""
    tasks = [find_task(name) for name in dict.fromkeys(names)]
    scores.check_tasks(tasks)
    if (folder := RunFolder(user_path(model))).exists():
        return _of_run(folder, tasks, device, limit)
    reader = reader_of(model, device)
    return {task.name: scores.score_task(reader, task, limit) for task in tasks}


def reader_of(model: str, device: str) -> Reader:
    """The model is read in fp32."""
    origin = open_origin(model)
    if (codec := codec_of(origin)) is None:
        raise UsageError(f"{model} has no tokenizer, so there is no way from text to its tokens.")
    special = origin.special_tokens()
    start = special.spellings.get("bos_token") or special.spellings.get("eos_token") if special else None
    on_device = origin.model().to(runtime_for_inference(device, "fp32").device)
    return Reader(on_device, codec, as_published=not origin.is_run, start=start)


def _of_run(folder: RunFolder, tasks: Sequence[ScoredTask], device: str, limit: int | None) -> dict[str, scores.Scores]:
    if (record := folder.record()).status != "finished":
        raise UsageError(f"{folder.path} has no final weights: its status is {record.status}.")
    job = reopened(folder)
    runtime = runtime_for_inference(device, job.spec.train.precision)
    found = {task.name: score_run(job, runtime, folder, task, limit) for task in tasks}
    if limit is None:
        for task in tasks:
            scores.keep(record, task, found[task.name])
        folder.write_record(record)
        mirror_curves(job, folder, record, {})
    return found
