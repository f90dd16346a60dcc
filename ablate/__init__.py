"""Find out whether a transformer architecture change really helps.

The public names are listed in __init__.pyi. Each is imported on first use, so that help and listing need no torch.
"""

import importlib

import lazy_loader

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    value = _import_name(name)
    if getattr(value, "__module__", "").startswith("ablate.model."):
        importlib.import_module("ablate.model.architecture")  # all of ablate's own options, before the caller adds one
    return value
