"""Models for use from Python."""

import os
from collections.abc import Sequence

import torch

from ablate.api.own_parts import adopt_own_parts
from ablate.config.planner import open_planner
from ablate.errors import UsageError
from ablate.hf.importing import Published
from ablate.jobs.opening import open_origin, published_origin
from ablate.model.kernels.base import Hardware
from ablate.model.kernels.choice import hardware_of
from ablate.model.transformer import Transformer
from ablate.paths import user_path
from ablate.records.model import ModelFolder
from ablate.records.run import RunFolder
from ablate.training.memory import check_weights_fit


def build_model(
    overrides: Sequence[str] = (),
    *,
    vocab_size: int | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
) -> Transformer:
    """The model that `ablate OVERRIDES` starts from, on the CPU. `model(tokens)` gives logits (B, T, V).

    The vocabulary is the tokenizer's, unless `vocab_size` is given. The other two stand for the command's flags.
    """
    if isinstance(overrides, str):
        raise UsageError(f"build_model takes a list of overrides, such as {overrides.split()!r}.")
    planner, lines = open_planner(overrides, config_dir, config_name)
    spec = planner.spec(lines)
    architecture = planner.architecture(spec, vocab_size)
    check_weights_fit(architecture, torch.device("cpu"), bytes_each=4)
    # A kernel for GPUs is built when it is asked for by name. `auto` takes one that runs anywhere.
    on_gpu = (
        getattr(spec.attention, "kernel", "auto") not in ("auto", "dense", "blocked", "sdpa")
        and torch.cuda.is_available()
    )
    hardware = hardware_of(torch.device("cuda"), "bf16") if on_gpu else Hardware()
    model = Transformer(architecture, architecture.kernel(hardware), spec.seed)
    if origin := planner.origin(spec):
        origin.load_into(model)
    return model


def load(run_dir: str | os.PathLike[str]) -> Transformer:
    """A finished run's model, or an imported one, on the CPU and in evaluation mode."""
    adopt_own_parts()  # so that it can tell whether a notebook's part is still the one that was trained
    if not ModelFolder(user_path(run_dir)).exists():
        RunFolder.open(run_dir)
    return open_origin(run_dir).model()


def from_hf(model: str | os.PathLike[str]) -> Transformer:
    """A transformers model from a folder or the hub as ablate's own, in fp32 on the CPU and in evaluation mode."""
    origin = published_origin(Published(os.fspath(model)))
    check_weights_fit(origin.architecture, torch.device("cpu"), bytes_each=4)
    return origin.model()
