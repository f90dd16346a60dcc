"""Find out whether a transformer architecture change really helps."""

import importlib
from typing import TYPE_CHECKING

from ablate.errors import RunFailed, UsageError
from ablate.version import __version__

if TYPE_CHECKING:
    from ablate.analysis.verdict import Comparison, compare
    from ablate.api.launching import sweep, train
    from ablate.api.models import build_model, from_hf, load
    from ablate.api.results import Run, Sweep, open_run, open_sweep, runs
    from ablate.model.activations import Activation
    from ablate.model.block import Block, Parallel, Serial
    from ablate.model.decoding import Decoder
    from ablate.model.feedforward import Mlp
    from ablate.model.frame import Frame
    from ablate.model.layer import Branch, Carrier, Connection, FeedForward, Layer, Mixer, Residual
    from ablate.model.mixers.attention import GroupedQuery, MultiHead
    from ablate.model.norms import Norm
    from ablate.model.objectives import Objective, Outputs
    from ablate.model.parameters import Linear, Role
    from ablate.model.patterns import Pattern
    from ablate.model.positions import Position, Scheme
    from ablate.model.shape import Shape
    from ablate.optim.optimizers import Optimizer
    from ablate.plugins import load_plugin

__all__ = [
    "Activation",
    "Block",
    "Branch",
    "Carrier",
    "Comparison",
    "Connection",
    "Decoder",
    "FeedForward",
    "Frame",
    "GroupedQuery",
    "Layer",
    "Linear",
    "Mixer",
    "Mlp",
    "MultiHead",
    "Norm",
    "Objective",
    "Optimizer",
    "Outputs",
    "Parallel",
    "Pattern",
    "Position",
    "Residual",
    "Role",
    "Run",
    "RunFailed",
    "Scheme",
    "Serial",
    "Shape",
    "Sweep",
    "UsageError",
    "__version__",
    "build_model",
    "compare",
    "from_hf",
    "load",
    "load_plugin",
    "open_run",
    "open_sweep",
    "runs",
    "sweep",
    "train",
]

# Imported on first use, so that `ablate --help` and tab completion do not wait for torch.
_HOMES = {
    "analysis.verdict": ("Comparison", "compare"),
    "api.launching": ("sweep", "train"),
    "api.models": ("build_model", "from_hf", "load"),
    "api.results": ("Run", "Sweep", "open_run", "open_sweep", "runs"),
    "model.activations": ("Activation",),
    "model.block": ("Block", "Parallel", "Serial"),
    "model.decoding": ("Decoder",),
    "model.feedforward": ("Mlp",),
    "model.frame": ("Frame",),
    "model.layer": ("Branch", "Carrier", "Connection", "FeedForward", "Layer", "Mixer", "Residual"),
    "model.mixers.attention": ("GroupedQuery", "MultiHead"),
    "model.norms": ("Norm",),
    "model.objectives": ("Objective", "Outputs"),
    "model.parameters": ("Linear", "Role"),
    "model.patterns": ("Pattern",),
    "model.positions": ("Position", "Scheme"),
    "model.shape": ("Shape",),
    "plugins": ("load_plugin",),
    "optim.optimizers": ("Optimizer",),
}


def __getattr__(name: str) -> object:
    if name == "testing":
        return importlib.import_module("ablate.testing")
    for home, names in _HOMES.items():
        if name in names:
            if home.startswith("model."):  # all of ablate's own options, before the caller adds one
                importlib.import_module("ablate.model.architecture")
            return getattr(importlib.import_module(f"ablate.{home}"), name)
    raise AttributeError(f"module 'ablate' has no attribute {name!r}")
