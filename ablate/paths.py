"""Paths as users type them, and those of the files that ship with ablate."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded. As in a shell, `~name` stays as it is where no user has that name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises an error there)


def bundled(name: str) -> Path:
    """A folder that ships with ablate: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    inside = package / "_bundled" / name
    return inside if inside.is_dir() else package.parent / name
