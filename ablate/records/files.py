"""Writing that survives a kill, locks that die with their process, and versioned JSON."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ablate.errors import UsageError

_DRAFTS = ".*.[0-9]*.partial"


class Stored(BaseModel):
    """A JSON file with a format version. Keys that a later release adds are kept."""

    model_config = ConfigDict(extra="allow")
    latest_format: ClassVar[int] = 1
    format: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
            if values["format"] > cls.latest_format:
                raise UsageError(f"{path} has format {values['format']}, from a later ablate. Upgrade ablate.")
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            raise Damaged(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise Damaged(f"{path} is damaged: {type(error).__name__}: {error}") from None

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1) + "\n")


class Damaged(UsageError):
    """A stored file that cannot be read."""

    code = "damaged"


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to build a file or folder, which becomes `path` only once it is whole and on disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        for part in [*draft.iterdir(), draft] if draft.is_dir() else [draft]:
            _sync(part)
        if path.is_dir():
            remove(path)
        draft.replace(path)
        _sync(path.parent)
    finally:
        remove(draft)


def remove_drafts(folder: Path) -> None:
    """Clear what killed writers left. The caller holds the folder's lock."""
    for draft in drafts_under(folder):
        remove(draft)


def drafts_under(folder: Path) -> list[Path]:
    """The drafts in a folder and in the folders directly inside it."""
    return [*folder.glob(_DRAFTS), *folder.glob(f"*/{_DRAFTS}")]


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def give_up() -> None:
    """As `on_wait`, it has `locked` raise BlockingIOError in the place of waiting."""
    raise BlockingIOError("another process holds the lock")


@contextmanager
def in_use(path: Path) -> Iterator[None]:
    """Hold a mark that `is_in_use` sees. Any number of processes can hold it together."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def is_locked(path: Path) -> bool:
    return _would_wait(path, "r", fcntl.LOCK_SH)


def is_in_use(path: Path) -> bool:
    return _would_wait(path, "r+", fcntl.LOCK_EX)


def _would_wait(path: Path, mode: str, lock: int) -> bool:
    try:
        with path.open(mode) as file:
            fcntl.flock(file, lock | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def output_root(folder: Path, kind: str) -> Path:
    """The output folder around OUTPUT_DIR/`kind`/NAME. The path may be a link to that folder, or from it."""
    ways = [folder.resolve(), folder.absolute()]
    for way in ways:
        if way.parent.name == kind and (way.parent.parent / "runs").is_dir():
            return way.parent.parent
    return ways[0].parent.parent


def slug(text: str, limit: int = 64) -> str:
    """Any text as part of a file name that needs no quoting, in a shell or in an override."""
    words = (re.sub(r"[^A-Za-z0-9_.]+", "-", word).strip("-.") for word in text.split())
    return "_".join(filter(None, words))[:limit].rstrip("-._") or "unnamed"


def is_index(path: Path) -> bool:
    """Whether this is the page that ablate keeps at the top of an output folder."""
    if path.name != "index.html" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b'<meta name="generator" content="ablate">' in file.read(512)
