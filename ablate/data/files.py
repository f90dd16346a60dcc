"""Finding the files that a path stands for, and opening them."""

import codecs
import glob
import io
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ablate.errors import UsageError, nearest
from ablate.paths import user_path

log = logging.getLogger(__name__)

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
ENCODING_ADVICE = "If it is text, name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."


def find_files(key: str, given: str, suffixes: Sequence[str] = ()) -> list[Path]:
    """A file, the files that match a glob, or those under a folder that have one of the suffixes."""
    path = user_path(given).absolute()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _under(path, suffixes)
        if not found:
            raise UsageError(f"{key}={given} is empty: it holds no {' or '.join(suffixes) or 'visible'} files.")
        return found
    # Only what the user typed is a pattern: the working directory may have brackets in its name.
    matches = glob.glob(str(user_path(given)), recursive=True)  # noqa: PTH207
    if found := sorted({file for match in matches for file in _expand(Path(match).absolute(), suffixes)}):
        return found
    near = nearest(path.name, (sibling.name for sibling in path.parent.glob("*")))
    raise UsageError(f"{key}={given}: no such file or folder. {near}".strip())


def _expand(path: Path, suffixes: Sequence[str]) -> list[Path]:
    return _under(path, suffixes) if path.is_dir() else [path]


def _under(root: Path, suffixes: Sequence[str]) -> list[Path]:
    found, left_out = [], []
    for folder, folders, names in os.walk(root, onerror=_refuse, followlinks=True):
        left_out += [name for name in folders if name.startswith(".")]
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            if name.startswith(".") or (suffixes and format_of(Path(name)) not in suffixes):
                left_out.append(name)
            else:
                found.append(Path(folder, name))
    if left_out and found:
        kinds = f" or not {' or '.join(suffixes)}" if suffixes else ""
        log.info(f"{root}: left out {len(left_out)} that are hidden{kinds}, such as {min(left_out)}.")
    return sorted(found)


def _refuse(error: OSError) -> None:
    raise UsageError(f"{error.filename} cannot be read: {error.strerror}.")


def format_of(path: Path) -> str:
    """The suffix in lower case, under any compression's."""
    return (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()


def stamp(file: Path) -> tuple[str, int, int, int]:
    """What changes when a file is edited."""
    with reading(file):
        status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from None


def refuse_lfs_pointer(path: Path) -> None:
    with reading(path), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UsageError(f"{path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    refuse_lfs_pointer(path)
    with reading(path):
        if codec := _CODECS.get(path.suffix.lower()):
            import pyarrow

            stream = pyarrow.input_stream(path, compression=codec)
        else:
            stream = path.open("rb")
        with io.TextIOWrapper(stream, "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding) as file:
            try:
                yield file
            except UnicodeError as error:
                raise UsageError(f"{path} is not {encoding} text ({error}). {ENCODING_ADVICE}") from None
