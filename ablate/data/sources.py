"""Where text comes from. A source lists its files and yields documents."""

import codecs
import logging
import os
import sysconfig
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from pydantic import Field, field_validator

from ablate.errors import UsageError, nearest
from ablate.spec import Option

log = logging.getLogger(__name__)

# A document comes in pieces, so that one of any size streams through.
Document = Iterable[str]


class Source(Option, group="data"):
    # These say where things are kept or how much is scored, and do not change the prepared text.
    not_content: ClassVar[tuple[str, ...]] = ("val_bytes", "cache_dir")

    val_fraction: float = Field(gt=0, lt=1)
    val_bytes: int = Field(ge=1024)
    cache_dir: str

    @property
    def name(self) -> str:
        """The override that a message about this source names."""
        return f"data={self.kind}"

    @abstractmethod
    def files(self) -> list[Path]: ...

    @abstractmethod
    def documents(self, files: list[Path]) -> Iterator[Document]: ...


class Stdlib(Source, kind="stdlib"):
    def files(self) -> list[Path]:
        left_out = ("test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__")
        found = []
        for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
            # `config-*` and `_sysconfig*` describe the machine that built this Python.
            folders[:] = [name for name in folders if name not in left_out and not name.startswith("config-")]
            found += [Path(folder, n) for n in names if n.endswith(".py") and not n.startswith("_sysconfig")]
        return sorted(found)

    def documents(self, files: list[Path]) -> Iterator[Document]:
        return (_read(file, "utf-8") for file in files)


class Text(Source, kind="text"):
    path: str | None = None
    encoding: str = "utf-8"

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError("is no text encoding. Common ones are utf-8, utf-16, cp1252, latin-1.") from None
        return encoding

    @property
    def name(self) -> str:
        return f"data.path={self.path}"

    def files(self) -> list[Path]:
        if not self.path:
            raise UsageError(f"data={self.kind} needs data.path=FILE_OR_FOLDER.")
        path = Path(self.path).expanduser().absolute()
        if path.is_file():
            return [path]
        if not path.is_dir():
            near = nearest(path.name, (sibling.name for sibling in path.parent.glob("*")))
            raise UsageError(f"{self.name}: no such file or folder. {near}".strip())
        return _visible_files(path)

    def documents(self, files: list[Path]) -> Iterator[Document]:
        return (_read(file, self.encoding) for file in files)


def _visible_files(root: Path) -> list[Path]:
    found, hidden = [], []
    for folder, folders, names in os.walk(root, followlinks=True):
        hidden += [name for name in folders + names if name.startswith(".")]
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    if hidden:
        log.info(f"{root}: {len(hidden)} hidden files or folders are left out, such as {hidden[0]}.")
    return sorted(found)


def _read(path: Path, encoding: str) -> Iterator[str]:
    advice = "If it is text, name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
    try:
        with path.open(encoding="utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding) as file:
            while piece := file.read(1 << 20):
                if "\0" in piece:
                    raise UsageError(f"{path} holds NUL characters, so it is not {encoding} text. {advice}")
                yield piece
    except UnicodeError as error:
        raise UsageError(f"{path} is not {encoding} text ({error}). {advice}") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
