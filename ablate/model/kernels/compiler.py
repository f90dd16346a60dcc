"""What torch's compiler needs of this machine, and how often it may compile one function."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from contextlib import AbstractContextManager
from pathlib import Path

import torch


def compile_obstacle(cuda: bool) -> str:
    """Why nothing can be compiled here, or nothing. Triton builds its launchers with a C compiler."""
    if cuda and not importlib.util.find_spec("triton"):
        return "triton is not installed"
    if not find_compiler(cuda):
        return f"no {'C' if cuda else 'C++'} compiler ({' or '.join(_compilers(cuda))}) is installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h is not installed (Debian and Ubuntu have it in python3-dev)"
    return ""


def find_compiler(cuda: bool) -> str | None:
    return next(filter(None, map(shutil.which, _compilers(cuda))), None)


def _compilers(cuda: bool) -> list[str]:
    if chosen := os.environ.get("CC" if cuda else "CXX"):
        return [chosen]
    return ["gcc", "clang"] if cuda else ["clang++" if sys.platform == "darwin" else "g++"]


def many_recompiles() -> AbstractContextManager[object]:
    """Each kind of layer compiles once for each shape, in training and evaluation. torch would stop at eight.

    A layer with a hook is another kind. torch would give it the graph of a layer with none, and skip the hook.
    """
    patch: AbstractContextManager[object] = torch._dynamo.config.patch(
        recompile_limit=1024, accumulated_recompile_limit=4096, skip_nnmodule_hook_guards=False
    )
    return patch
