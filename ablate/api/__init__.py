"""The functions that a script or a notebook calls. Each module is imported only when it is needed."""

import importlib


def __getattr__(name: str) -> object:
    if name in ("build_model", "from_hf", "load"):
        return getattr(importlib.import_module("ablate.api.models"), name)
    raise AttributeError(f"module 'ablate.api' has no attribute {name!r}")
