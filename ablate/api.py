"""Models for use from Python."""

import os
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ablate.config.loader import Loader
from ablate.config.overrides import quote_text
from ablate.config.planner import Planner
from ablate.errors import UsageError
from ablate.model.architecture import Architecture
from ablate.model.kernels.base import Hardware
from ablate.model.kernels.choice import hardware_of
from ablate.model.transformer import Transformer
from ablate.records.files import Damaged
from ablate.records.run import RunFolder
from ablate.train.checkpoints import FINAL_WEIGHTS
from ablate.train.job import RunSpec
from ablate.train.runtime import check_weights_fit


def build_model(overrides: Sequence[str] = (), *, vocab_size: int | None = None) -> Transformer:
    """The model that `ablate OVERRIDES` starts from, on the CPU. `model(tokens)` gives logits (B, T, V).

    The vocabulary is the tokenizer's, unless `vocab_size` is given.
    """
    if isinstance(overrides, str):
        raise UsageError(f"build_model takes a list of overrides, such as {overrides.split()!r}.")
    spec = RunSpec.parse(Loader.bundled().values([quote_text(override) for override in overrides]))
    architecture = Planner(Loader.bundled()).architecture(spec, vocab_size)
    check_weights_fit(architecture, torch.device("cpu"), bytes_each=4)
    # A kernel for GPUs is built when it is asked for by name. `auto` takes one that runs anywhere.
    on_gpu = (
        getattr(spec.attention, "kernel", "auto") not in ("auto", "dense", "blocked", "sdpa")
        and torch.cuda.is_available()
    )
    hardware = hardware_of(torch.device("cuda"), bf16=True) if on_gpu else Hardware()
    return Transformer(architecture, architecture.kernel(hardware)).initialize(spec.seed)


def load(run_dir: str | os.PathLike[str]) -> Transformer:
    """A finished run's model, on the CPU and in evaluation mode."""
    folder = RunFolder.open(run_dir)
    record = folder.record()
    if record.status != "finished":
        raise UsageError(f"{run_dir} has no final weights: its status is {record.status}.")
    spec = RunSpec.parse(folder.config())
    model = _portable(spec.sized(record.vocab_size, spec.train.seq_len, record.separator))
    path = folder.checkpoints / FINAL_WEIGHTS
    try:
        model.load_state_dict(load_file(path))
    except (SafetensorError, FileNotFoundError, RuntimeError) as error:
        raise Damaged(f"{path} cannot be loaded: {error}") from None
    return model.eval()


def _portable(architecture: Architecture) -> Transformer:
    return Transformer(architecture, architecture.kernel(Hardware(), wanted="auto"))
