"""Opening the users' data files."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from ablate.errors import UsageError

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
ENCODING_ADVICE = "If it is text, name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."


def format_of(path: Path) -> str:
    """The suffix in lower case, under any compression's."""
    return (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()


class Stamp(NamedTuple):
    """What changes when a file is edited."""

    path: str
    size: int
    modified: int
    changed: int


def stamp(file: Path) -> Stamp:
    with reading(file):
        status = file.stat()
    return Stamp(str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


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
