"""A stored run as a job again: to measure it, to read its batches, or to fork it."""

from collections.abc import Sequence
from dataclasses import replace

from ablate.config.origins import stored_spec
from ablate.config.planner import Planner, label_of
from ablate.data.batches import training_batch
from ablate.data.corpus import Corpus, prepare
from ablate.data.sources import Source
from ablate.data.surprise import is_unusual
from ablate.data.tasks import Batch
from ablate.data.tokenizers import Tokenizer
from ablate.errors import UsageError
from ablate.model.cost import parameter_shapes
from ablate.records.run import RunFolder
from ablate.spec import Spec, key_of
from ablate.terminal import warn_once
from ablate.train.fork import Fork
from ablate.train.job import Job, RunSpec, code_hash, within
from ablate.train.settings import Training

_DECIDE_THE_RUNTIME = ("train.precision", "train.compile", "train.device", "attention", "pattern", "stability")
# Nothing after the first step depends on these.
_OVER_BY_THEN = ("init", "init_from")


class Reading(Spec):
    """As much of a run's config as its batches follow from, which no plug-in touches."""

    data: Source
    tokenizer: Tokenizer
    train: Training
    seed: int


def reading_of(folder: RunFolder) -> tuple[Reading, Corpus]:
    config = folder.config() | _relocated(folder)
    reading = Reading.parse({key: config.get(key) for key in Reading.model_fields})
    corpus = prepare(reading.data, reading.tokenizer)
    _check_same_data(folder, corpus)
    return reading, corpus


class Batches:
    """A stored run's batches, made again from its data."""

    def __init__(self, folder: RunFolder) -> None:
        self._reading, self._corpus = reading_of(folder)

    def at(self, step: int) -> Batch:
        seed, train = self._reading.seed, self._reading.train
        return training_batch(self._corpus, seed, train.batch_of(step), train.batch_size, train.seq_len)

    def is_unusual(self, step: int) -> bool:
        return is_unusual(self.at, step, self._corpus.vocab_size)

    def text(self, step: int) -> list[str]:
        """Each row as text, or as ids where the tokenizer is not known."""
        codec = self._corpus.codec
        return [codec.show(row) if codec else " ".join(map(str, row)) for row in self.at(step)[0].tolist()]


def reopened(folder: RunFolder) -> Job:
    record, spec = folder.record(), stored_spec(folder, **_relocated(folder))
    return Job(spec, reading_of(folder)[1], tuple(record.overrides), record.label, vocab_size=record.vocab_size)


def forked(planner: Planner, folder: RunFolder, step: int, overrides: Sequence[str]) -> Job:
    record, before, keys = folder.record(), stored_spec(folder, **_relocated(folder)), list(map(key_of, overrides))
    if step and step not in folder.checkpoint_steps():
        kept = ", ".join(map(str, [0, *folder.checkpoint_steps()]))
        raise UsageError(
            f"{folder.path} has no checkpoint at step {step}. A fork can start at: {kept}. To get others, fork at 0 "
            "with train.checkpoint_every=N train.keep_checkpoints=all."
        )
    for key in keys:
        if within(key, ("size", "preset", "init_from")) or (step and within(key, _OVER_BY_THEN)):
            raise UsageError(f"{key} would have no effect on a fork, which goes on with its parent's model.")
    inherited = {key: value for key, value in before.dump().items() if key not in ("size", "preset", "init_from")}
    label = f"{record.label} fork at {step}" + f" {label_of(overrides)}" * (label_of(overrides) != "default")
    inherited |= {"label": label, "stale": "retrain", "wandb": inherited["wandb"] | {"arm": None, "job_type": "fork"}}
    values = planner.loader.values(planner.loader.on_top_of(inherited, overrides))
    values |= {"size": before.size, "preset": before.preset, "init_from": before.init_from}
    job = planner.job_from(values, [*record.overrides, *overrides])
    if not any(within(key, ("data", "tokenizer")) for key in keys):
        _check_same_data(folder, job.corpus)
    if step:
        _check_goes_on(before, job, record.vocab_size, step)
    if record.code != code_hash():
        warn_once(["Other model or training code made the parent, so the fork may not repeat it exactly."])
    keeps_runtime = not any(within(key, _DECIDE_THE_RUNTIME) for key in keys)
    return replace(job, fork=Fork(folder, record, step, keeps_runtime))


def _check_goes_on(before: RunSpec, job: Job, vocab_size: int, step: int) -> None:
    spec = job.spec
    if step >= spec.train.steps:
        raise UsageError(f"Nothing is left to train after step {step}. Raise train.steps, or fork earlier.")
    if past := [it for it in set(spec.train.skip_batches) ^ set(before.train.skip_batches) if it <= step]:
        raise UsageError(f"train.skip_batches: step {past[0]} is already behind the checkpoint at {step}.")
    if spec.optimizer.kind != before.optimizer.kind:
        raise UsageError(f"The checkpoint holds the state of optimizer={before.optimizer.kind}, and of no other.")
    theirs, ours = map(parameter_shapes, (before.sized(vocab_size, before.train.seq_len, 0), job.architecture))
    if changed := [name for name in theirs | ours if theirs.get(name) != ours.get(name)]:
        raise UsageError(
            f"These overrides change the parameters ({changed[0]}), so the checkpoint does not fit. Fork at 0."
        )


def _relocated(folder: RunFolder) -> dict[str, object]:
    """The output folder as it is now, wherever the command that made it was run from."""
    config, root = folder.config(), folder.path.absolute().parent.parent
    if folder.path.absolute().parent.name != "runs":
        return {}
    data = dict(config.get("data", {}))
    if data.get("cache_dir") == f"{config.get('output_dir')}/cache":
        data["cache_dir"] = str(root / "cache")
    return {"output_dir": str(root), "data": data}


def _check_same_data(folder: RunFolder, corpus: Corpus) -> None:
    if corpus.hash != folder.record().data_hash:
        raise UsageError(f"{corpus.label} is no longer the data that {folder.path} was trained on.")
