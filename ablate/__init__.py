"""Find out whether a transformer architecture change really helps."""

import importlib
from typing import TYPE_CHECKING

from ablate.errors import UsageError
from ablate.version import __version__

if TYPE_CHECKING:
    from ablate.analysis.verdict import Comparison, compare
    from ablate.api import build_model, load

__all__ = ["Comparison", "UsageError", "__version__", "build_model", "compare", "load"]

# Imported on first use, so that `ablate --help` and tab completion do not wait for torch.
_HOMES = {"build_model": "api", "load": "api", "compare": "analysis.verdict", "Comparison": "analysis.verdict"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ablate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ablate.{_HOMES[name]}"), name)
