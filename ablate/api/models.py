"""Models: built from a config, loaded from a run, brought in from transformers, and written out for it."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ablate.api.configuration import Configuration, Folder, check_overrides
from ablate.api.own_parts import adopt_own_parts
from ablate.errors import UsageError
from ablate.hf.exporting import ExportedTokens, export
from ablate.hf.importing import Published
from ablate.jobs.opening import codec_of, import_model, open_origin, published_origin
from ablate.model.cost import cost
from ablate.model.kernels.base import Hardware
from ablate.model.kernels.choice import hardware_of
from ablate.model.transformer import Transformer
from ablate.paths import user_path
from ablate.store.files import draft_for, put_in_place, slug
from ablate.store.model import ModelFolder
from ablate.store.run import RunFolder
from ablate.training.device.memory import check_weights_fit

log = logging.getLogger(__name__)

_RUN_ANYWHERE = ("auto", "dense", "blocked", "sdpa")  # a kernel for GPUs is built only when it is asked for by name


def build_model(
    overrides: Sequence[str] = (),
    *,
    vocab_size: int | None = None,
    config_dir: Folder | None = None,
    config_name: str | None = None,
) -> Transformer:
    """The model that `ablate OVERRIDES` starts from, on the CPU. `model(tokens)` gives logits (B, T, V).

    The vocabulary is the tokenizer's, unless `vocab_size` is given. The other two stand for the command's flags.
    """
    check_overrides("build_model", overrides)
    planner, lines = Configuration(overrides, config_dir, config_name).planner()
    spec = planner.spec(lines)
    architecture = planner.architecture(spec, vocab_size)
    check_weights_fit(architecture, torch.device("cpu"), bytes_each=4)
    hardware = Hardware()
    if getattr(spec.attention, "kernel", "auto") not in _RUN_ANYWHERE and torch.cuda.is_available():
        hardware = hardware_of(torch.device("cuda"), "bf16")
    model = Transformer(architecture, architecture.kernel(hardware), spec.seed)
    if origin := planner.origin(spec):
        origin.load_into(model)
    return model


def load(run_dir: Folder) -> Transformer:
    """A finished run's model, or an imported one, on the CPU and in evaluation mode."""
    adopt_own_parts()  # so that it can tell whether a notebook's part is still the one that was trained
    if not ModelFolder(user_path(run_dir)).exists():
        RunFolder.open(run_dir)  # which refuses anything else, so that it is not taken for a hub name
    return open_origin(run_dir).model()


def from_hf(model: Folder) -> Transformer:
    """A transformers model from a folder or the hub as ablate's own, in fp32 on the CPU and in evaluation mode."""
    origin = published_origin(Published(os.fspath(model)))
    check_weights_fit(origin.architecture, torch.device("cpu"), bytes_each=4)
    return origin.model()


def keep_published(name: str, target: Path | None) -> dict[str, Any]:
    """Store a transformers model as ablate's own, by default in outputs/models."""
    model = Published(name)
    if target is None:
        target = Path("outputs", "models", slug(model.folder.resolve().name if model.folder else name))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
    import_model(model, target)
    return {
        "path": str(target),
        "family": model.config["model_type"],
        "params": cost(model.architecture).params,
        **model.architecture.dump(),
    }


def export_model(run: str, target: Path) -> dict[str, Any]:
    """Write a folder that transformers loads."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} exists and is not empty. Name a new folder.")
    origin = open_origin(run)
    tokens = ExportedTokens(codec_of(origin), origin.special_tokens(), origin.architecture.vocab_size, origin.is_run)
    if tokens.codec and not tokens.own and not origin.is_run:
        log.warning("This import holds no special tokens or chat template. To export them, import the model again.")
    folder = target.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with draft_for(folder) as draft:
        exported = export(origin.model(), tokens, draft)
        put_in_place(draft, folder, is_for_user=True)
    return {"path": str(target), "family": exported.family, "logit_error": exported.logit_error}
