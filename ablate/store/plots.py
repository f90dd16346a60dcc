"""Where a command's plot goes. It never takes the place of a user's file."""

import io
import itertools
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from PIL import Image, PngImagePlugin

from ablate.errors import UsageError
from ablate.store.files import staged, unless_read_only


def check_named_plot(path: Path) -> None:
    """For a file that the user names, before the work that it shows."""
    if not _is_free(path):
        raise UsageError(f"--plot {path} exists, and is no plot of ablate's. Name another file.")


def save_named_plot(path: Path, png: bytes) -> Path:
    check_named_plot(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return _write(path, png)


def free_plot_name(path: Path) -> Path:
    """For a name that a user may have chosen as well: NAME.png, or else NAME-2.png, and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(filter(_is_free, itertools.chain([path], numbered)))


def save_plot(path: Path, png: bytes) -> Path:
    """Under a name that is ablate's. Returns where it went, which for a read-only folder is a temporary one."""
    with unless_read_only(f"{path.parent} is read-only, so the plot goes to a temporary folder."):
        return _write(path, png)
    return _write(Path(tempfile.mkdtemp(prefix="ablate-"), path.name), png)


def _write(path: Path, png: bytes) -> Path:
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "ablate")
    with staged(path) as draft:
        Image.open(io.BytesIO(png)).save(draft, "png", optimize=True, pnginfo=signature)
    return path


def _is_free(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == "ablate" and not path.is_symlink()
    return False
