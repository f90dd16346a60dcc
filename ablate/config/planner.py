"""From overrides to jobs: validated, frozen, and with their data prepared."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ablate import plugins
from ablate.config.application import hydra_keys_in_files
from ablate.config.composer import Composer
from ablate.config.inheriting import Inherited
from ablate.config.overrides import quote_text
from ablate.data.corpus import Corpus, prepare
from ablate.data.scored_tasks import find_task
from ablate.data.val_sets import read_val_set
from ablate.errors import UsageError
from ablate.jobs.job import Job
from ablate.jobs.opening import open_origin
from ablate.jobs.origin import Origin
from ablate.jobs.run_spec import RunSpec, label_of
from ablate.measures.idle import refuse_ignored_settings
from ablate.measures.taking import check_measures
from ablate.model.architecture import Architecture, Design
from ablate.model.cost import cost
from ablate.model.growth import weights_of
from ablate.model.parametrization import Ratios
from ablate.model.shape import Shape
from ablate.model.transformer import Transformer
from ablate.optim.scaling import RoleFactors
from ablate.spec import key_of, within
from ablate.terminal import warn_once

# They only name a run, so they are no part of what it was asked to train.
_NAMES = ("label", "wandb.group", "wandb.arm", "wandb.job_type")


class Planner:
    def __init__(self, composer: Composer) -> None:
        self.composer = composer
        self._prepare = functools.cache(prepare)
        self._origin = functools.cache(open_origin)
        self._val_set = functools.cache(read_val_set)
        self._task = functools.cache(find_task)
        self._jobs: dict[tuple[str, ...], Job] = {}

    def spec(self, overrides: Sequence[str]) -> RunSpec:
        return RunSpec.parse(self.values(overrides))

    def values(self, overrides: Sequence[str], inherited: Inherited | None = None) -> dict[str, Any]:
        """The config's values, with the steps that `train.tokens_per_param` comes to, and the keys that follow the
        steps."""
        values = self.composer.values(overrides, inherited)
        if not isinstance(values.get("train"), dict) or values["train"].get("tokens_per_param") is None:
            return values
        if "train.steps" in map(key_of, overrides):
            raise UsageError(
                "train.steps and train.tokens_per_param both set the budget. Leave one out, or set the second to null."
            )
        spec = RunSpec.parse(values | {"train": values["train"] | {"steps": 2**53}})
        tokens = (spec.train.tokens_per_param or 0) * cost(self.architecture(spec)).params
        steps = max(1, round(tokens / (spec.train.batch_size * spec.train.seq_len)))
        return self.composer.values([*overrides, f"train.steps={steps}"], inherited)

    def corpus(self, spec: RunSpec) -> Corpus:
        return self._prepare(spec.data, spec.tokenizer)

    def origin(self, spec: RunSpec) -> Origin | None:
        return self._origin(spec.init_from) if spec.init_from else None

    def architecture(self, spec: RunSpec, vocab_size: int | None = None) -> Architecture:
        """The architecture, found without preparing any data.

        With a `vocab_size` of the caller's, the last token starts a document.
        """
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
        key = tuple(overrides)
        if key not in self._jobs:
            self._jobs[key] = self.job_from(self.values(key), key)
        return self._jobs[key]

    def job_from(self, values: Mapping[str, Any], overrides: Sequence[str]) -> Job:
        spec = RunSpec.parse(values)
        _check_decay(spec)
        corpus = self.corpus(spec)
        corpus.check_length(spec.train.batch_size, spec.train.seq_len)
        asked = tuple(line for line in overrides if key_of(line) not in _NAMES and not line.startswith("hydra"))
        origin = self.origin(spec)
        vocab_size = origin.architecture.vocab_size if origin else None
        val_sets = tuple(self._val_set(name, path, spec.data) for name, path in spec.val_sets.items())
        job = Job(spec, corpus, asked, spec.label or label_of(asked), origin, vocab_size=vocab_size)
        job = replace(job, val_sets=val_sets, tasks=tuple(map(self._task, dict.fromkeys(spec.tasks))))
        if spec.optimizer.lr_factors != RoleFactors():
            with torch.device("meta"):
                spec.optimizer.lr_factors.check(Transformer(job.architecture, "dense"))
        if spec.ratios != Ratios():
            weights_of(job.architecture, Transformer)
        if not job.architecture.is_static() or plugins.used_by(job.architecture.parts()):
            refuse_ignored_settings(job.architecture, default_design)
        check_measures(job)
        if job.origin:
            _check_origin(job, job.origin)
        return job

    def refuse_own_hydra_settings(self, overrides: Sequence[str], shared: Sequence[str]) -> None:
        """Hydra's settings hold for a whole command, so a file that only some runs use cannot have any."""
        if keys := hydra_keys_in_files(self.composer, overrides) - hydra_keys_in_files(self.composer, shared):
            raise UsageError(f"one of its files sets {min(keys)}, which has an effect only from the command line.")


@functools.lru_cache(maxsize=64)
def default_design(shape: Shape) -> Design:
    """What the model would be with no overrides but these dimensions."""
    lines = [f"model.{key}={getattr(shape, key)}" for key in ("d_model", "n_layers", "n_heads")]
    even_head = f"model.head_dim={max(2, shape.head_width // 2 * 2)}"
    return RunSpec.parse(Composer.bundled().values([*lines, even_head]))


def open_planner(
    overrides: Sequence[str], config_dir: str | os.PathLike[str] | None = None, config_name: str | None = None
) -> tuple[Planner, list[str]]:
    """A planner and the overrides for it, for a command or a call that builds one job and launches nothing."""
    lines = [quote_text(override) for override in overrides]
    settings = [line for line in lines if key_of(line).startswith(("hydra.", "hydra/"))]
    if idle := [line for line in settings if key_of(line) != "hydra.searchpath"]:
        raise UsageError(f"{idle[0]} has an effect only on a run, a multirun or a sweep.")
    if config_dir or config_name or settings:
        composer = Composer(os.fspath(config_dir) if config_dir else None, config_name, lines)
    else:
        composer = Composer.bundled()
    if any(within(key, ["hydra.sweeper.params"]) for key in hydra_keys_in_files(composer, lines)):
        raise UsageError("One of these files sets hydra.sweeper.params, which makes many runs. Only one is built here.")
    return Planner(composer), [line for line in lines if line not in settings]


def _check_decay(spec: RunSpec) -> None:
    """The spec itself allows this, so that a stored run with such a decay still opens."""
    optimizer = spec.optimizer
    if optimizer.decay == "independent" and optimizer.weight_decay >= 1:
        raise UsageError(
            f"With optimizer.decay=independent, optimizer.weight_decay={optimizer.weight_decay:g} would erase the "
            "weights in one step. Set optimizer.decay=coupled, which recipe=quiet is made for, or a weight decay such "
            "as 1e-4."
        )


def _check_origin(job: Job, origin: Origin) -> None:
    origin.files()
    if job.corpus.vocab_size > origin.architecture.vocab_size:
        advice = ""
        if job.corpus.codec and job.corpus.codec.adds_separator:
            advice = " It names no end token, so one was added. If it was imported earlier, import it again."
        raise UsageError(
            f"init_from={origin.name} has a vocabulary of {origin.architecture.vocab_size:,}, and the tokenizer "
            f"has {job.corpus.vocab_size:,}.{advice}"
        )
    fresh, unused = origin.differences(job.architecture)
    if not fresh and job.spec.init.kind != "fan_in":
        raise UsageError(f"init={job.spec.init.kind} would be ignored: init_from gives every weight.")
    if not fresh and job.spec.init.zero_outputs:
        raise UsageError("init.zero_outputs would be ignored: init_from gives every weight.")
    if not fresh and job.spec.init.by_position and job.spec.recipe == "standard":  # a recipe also sets the schedule
        raise UsageError("init.by_position would be ignored: init_from gives every weight.")
    if job.architecture.base_layer().multipliers != origin.architecture.base_layer().multipliers:
        warn_once(
            [
                f"parametrization={job.spec.parametrization.kind} has other multipliers than init_from={origin.name} "
                f"was trained with, so its weights compute something else at first."
            ]
        )
    for names, what in ((fresh, "lacks these parameters, which start afresh"), (unused, "has no use here for")):
        if kinds := dict.fromkeys(re.sub(r"\.\d+", ".*", name) for name in names):
            warn_once([f"init_from={origin.name} {what}: {', '.join(kinds)}."])
    if origin.tokenizer() is None:
        warn_once([f"init_from={origin.name} has no tokenizer.json. Make sure that `tokenizer` is the one it knows."])
