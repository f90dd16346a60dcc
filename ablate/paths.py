"""Paths as users type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded. As in a shell, `~name` stays as it is where no user has that name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises an error there)
