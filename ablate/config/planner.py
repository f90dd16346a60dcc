"""From overrides to jobs: validated, frozen, and with their data prepared."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ablate.config.loader import Loader
from ablate.config.origins import open_origin
from ablate.data.corpus import Corpus, prepare
from ablate.errors import UsageError
from ablate.model.architecture import Architecture
from ablate.spec import key_of
from ablate.terminal import warn_once
from ablate.train.job import BOOKKEEPING, Job, RunSpec, within
from ablate.train.long_context import TIMES, check_enough_text
from ablate.train.origin import Origin

# A sweep adds these to each job, so they are no part of what the user asked for.
_SET_BY_SWEEP = ("label", "wandb.group", "wandb.arm", "wandb.job_type")


class Planner:
    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._prepare = functools.cache(prepare)
        self._origin = functools.cache(open_origin)
        self._jobs: dict[tuple[str, ...], Job] = {}

    @classmethod
    @functools.cache
    def of(cls, loader: object) -> "Planner":
        """One for a whole command, so that the launcher gets the very jobs that the sweeper planned."""
        if not isinstance(loader, Loader):
            raise UsageError("ablate's launcher and sweepers work only under the `ablate` command.")
        return cls(loader)

    def spec(self, overrides: Sequence[str]) -> RunSpec:
        return RunSpec.parse(self.loader.values(overrides))

    def corpus(self, spec: RunSpec) -> Corpus:
        return self._prepare(spec.data, spec.tokenizer)

    def origin(self, spec: RunSpec) -> Origin | None:
        return self._origin(spec.init_from) if spec.init_from else None

    def architecture(self, spec: RunSpec, vocab_size: int | None = None) -> Architecture:
        """Without preparing any data. With a `vocab_size` of the caller's, the last token starts a document."""
        if origin := self.origin(spec):
            if vocab_size not in (None, origin.architecture.vocab_size):
                raise UsageError(f"init_from={origin.name} has a vocabulary of {origin.architecture.vocab_size:,}.")
            separator = spec.tokenizer.vocabulary(spec.data.cache)[1] if spec.model.mask_documents else None
            return spec.sized(origin.architecture.vocab_size, spec.train.seq_len, separator)
        if vocab_size := vocab_size or getattr(spec.data, "vocab_size", None):
            return spec.sized(vocab_size, spec.train.seq_len, vocab_size - 1)
        vocab_size, separator = spec.tokenizer.vocabulary(spec.data.cache)
        return spec.sized(vocab_size, spec.train.seq_len, separator)

    def job(self, overrides: Sequence[str]) -> Job:
        key = tuple(override for override in overrides if not key_of(override).startswith("hydra"))
        if key not in self._jobs:
            self._jobs[key] = self.job_from(self.loader.values(key), key)
        return self._jobs[key]

    def job_from(self, values: Mapping[str, Any], overrides: Sequence[str]) -> Job:
        spec = RunSpec.parse(values)
        corpus = self.corpus(spec)
        corpus.check_length(spec.train.batch_size, spec.train.seq_len)
        asked = tuple(override for override in overrides if key_of(override) not in _SET_BY_SWEEP)
        origin = self.origin(spec)
        vocab_size = origin.architecture.vocab_size if origin else None
        job = Job(spec, corpus, asked, spec.label or label_of(asked), origin, vocab_size=vocab_size)
        job.architecture  # noqa: B018  (it is checked as it is made)
        if "long_context" in spec.measure:
            check_enough_text(corpus, job.architecture, TIMES)
        if job.origin:
            _check_origin(job, job.origin)
        return job


def _check_origin(job: Job, origin: Origin) -> None:
    origin.files()
    if job.corpus.vocab_size > origin.architecture.vocab_size:
        raise UsageError(
            f"init_from={origin.name} has a vocabulary of {origin.architecture.vocab_size:,}, and the tokenizer "
            f"has {job.corpus.vocab_size:,}."
        )
    fresh, unused = origin.differences(job.architecture)
    if not fresh and job.spec.init.kind != "fan_in":
        raise UsageError(f"init={job.spec.init.kind} would be ignored: init_from gives every weight.")
    for names, what in ((fresh, "lacks these parameters, which start afresh"), (unused, "has no use here for")):
        kinds = dict.fromkeys(re.sub(r"\.\d+", ".*", name) for name in names)
        warn_once([f"init_from={origin.name} {what}: {', '.join(kinds)}."] * bool(names))
    if origin.tokenizer() is None:
        warn_once([f"init_from={origin.name} has no tokenizer.json. Make sure that `tokenizer` is the one it knows."])


def label_of(overrides: Sequence[str]) -> str:
    telling = (override for override in overrides if not within(key_of(override), BOOKKEEPING))
    return " ".join(override.replace("'", "") for override in telling) or "default"
