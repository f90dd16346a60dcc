"""Which of the flash-attn packages are installed, and why one cannot be used."""

import importlib
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType

import torch

from ablate.terminal import warn_once

VERSIONS = (2, 3, 4)
_DISTRIBUTIONS = {2: "flash-attn", 3: "flash-attn-3", 4: "flash-attn-4"}
_MODULES = {
    2: ["flash_attn"],
    3: ["flash_attn_3.flash_attn_interface", "flash_attn_interface"],
    4: ["flash_attn.cute"],
}
_OPERATOR_NAMESPACES = {2: "flash_attn", 3: "flash_attn_3"}
_NOT_INSTALLED = "is not installed"


@dataclass(frozen=True)
class Package:
    module: ModuleType | None
    release: str = ""
    problem: str = ""  # why there is no module


def find_package(version: int) -> Package:
    release = release_of(_DISTRIBUTIONS[version])
    # Version 2.8.3 ships a prototype under version 4's module name, whose backward pass ignores a window.
    if version == 4 and not release:
        return Package(None, problem=_NOT_INSTALLED)
    for name in _MODULES[version]:
        try:
            module = importlib.import_module(name)
        except Exception as error:  # a build for another torch or CUDA can raise anything
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                continue
            problem = f"cannot be imported ({type(error).__name__}: {error})"
            warn_once([f"flash-attn {version} {problem}, so it is not used."])
            return Package(None, release, problem)
        if hasattr(module, "flash_attn_func"):  # version 4 alone installs an empty `flash_attn`
            return Package(module, release or getattr(module, "__version__", "unknown"))
    return Package(None, problem=_NOT_INSTALLED)


def installed_versions() -> frozenset[int]:
    return frozenset(version for version in VERSIONS if find_package(version).module)


def can_be_traced(version: int) -> bool:
    """Whether the package has told torch of its operator. Version 4 and builds of 3 before December 2025 do not."""
    namespace = _OPERATOR_NAMESPACES.get(version)
    return namespace is not None and hasattr(getattr(torch.ops, namespace), "_flash_attn_forward")


def release_of(distribution: str) -> str:
    """The package's version, or nothing if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""
