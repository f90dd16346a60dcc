"""Where data comes from: the `data` group."""

import itertools
import json
import logging
import os
import sysconfig
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, TextIO

from pydantic import AfterValidator, Field, model_validator

from ablate.data.files import ENCODING_ADVICE, format_of, open_text, reading, refuse_lfs_pointer
from ablate.data.finding import find_files, is_saved_dataset
from ablate.errors import UsageError
from ablate.paths import user_path
from ablate.spec import Option

log = logging.getLogger(__name__)

# For a document in JSON Lines, Parquet or a dataset, which has to be held whole. A text file is streamed.
MOST_CHARACTERS = 100_000_000
_USUAL_VAL_FRACTION = 0.05

# A document comes in pieces, so that one of any size streams through.
Document = Iterable[str]


def _known_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError("is no text encoding. Common ones are utf-8, utf-16, cp1252, latin-1.") from None
    return encoding


Encoding = Annotated[str, AfterValidator(_known_encoding)]


class Source(Option, group="data"):
    val_fraction: float | None = Field(default=None, gt=0, lt=1)
    val_bytes: int = Field(ge=1024)
    val_skip: int = Field(default=0, ge=0)
    cache_dir: str

    @property
    def label(self) -> str:
        """The override that a message about this source names."""
        return f"data={self.kind}"

    @property
    def held_out(self) -> float:
        return self.val_fraction or _USUAL_VAL_FRACTION

    @property
    def cache(self) -> Path:
        return user_path(self.cache_dir).absolute()

    @abstractmethod
    def files(self) -> tuple[list[Path], list[Path]]:
        """The files to train on, and those that the user names for validation."""

    def _one_validation(self, key: str) -> Self:
        if getattr(self, key) is not None and self.val_fraction is not None:
            raise ValueError(f"data.val_fraction has no effect beside data.{key}. Set one of them to null.")
        return self


class TextSource(Source):
    @abstractmethod
    def documents(self, files: list[Path]) -> Iterator[Document]: ...

    def validation_documents(self, files: list[Path]) -> Iterator[Document] | None:
        """The validation documents, or None where they are to be held out from the rest."""
        return self.documents(files) if files else None

    def on_prepared(self) -> None:
        """Called once all of its text is in the cache."""


class _AtPath(Source):
    suffixes: ClassVar[tuple[str, ...]] = ()  # of the files to take from a folder
    path: str | None = None
    val_path: str | None = None

    @model_validator(mode="after")
    def _checked(self) -> Self:
        return self._one_validation("val_path")

    @property
    def label(self) -> str:
        return f"data.path={self.path}"

    def files(self) -> tuple[list[Path], list[Path]]:
        if not self.path:
            raise UsageError(f"data={self.kind} needs data.path=FILE, FOLDER or GLOB.")
        for given in filter(None, [self.path, self.val_path]):
            if is_saved_dataset(user_path(given)):
                raise UsageError(f"{given} was written by save_to_disk. Use data=hub data.name={given}")
        val = find_files("data.val_path", self.val_path, self.suffixes) if self.val_path else []
        train = [file for file in find_files("data.path", self.path, self.suffixes) if file not in val]
        if not train:
            raise UsageError(f"{self.label} holds nothing that is not in data.val_path.")
        return train, val


class Stdlib(TextSource, kind="stdlib"):
    def files(self) -> tuple[list[Path], list[Path]]:
        left_out = ("test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__")
        found = []
        for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
            # `config-*` and `_sysconfig*` describe the machine that built this Python.
            folders[:] = [name for name in folders if name not in left_out and not name.startswith("config-")]
            found += [Path(folder, n) for n in names if n.endswith(".py") and not n.startswith("_sysconfig")]
        return sorted(file for file in found if file.stat().st_size), []

    def documents(self, files: list[Path]) -> Iterator[Document]:
        return (_text_of(file, "utf-8") for file in files)


class Text(_AtPath, TextSource, kind="text"):
    encoding: Encoding = "utf-8"

    def documents(self, files: list[Path]) -> Iterator[Document]:
        for kind in (JsonLines, Parquet):
            if other := next((file for file in files if format_of(file) == f".{kind.kind}"), None):
                raise UsageError(f"data=text would take {other} as plain text. Use data={kind.kind}.")
        return (_text_of(file, self.encoding) for file in files)


def _text_of(path: Path, encoding: str) -> Iterator[str]:
    """A file's text in pieces, without the newlines at its end, which editors add and remove."""
    held = ""
    with open_text(path, encoding) as file:
        while piece := file.read(1 << 20):
            _refuse_nul(piece, path, encoding)
            if body := piece.rstrip("\n"):
                yield held + body
                held = ""
            held += piece[len(body) :]


def _refuse_nul(text: str, path: Path, encoding: str) -> None:
    if "\0" in text:
        raise UsageError(f"{path} holds NUL characters, so it is not {encoding} text. {ENCODING_ADVICE}")


class JsonLines(_AtPath, TextSource, kind="jsonl"):
    suffixes = (".jsonl", ".ndjson", ".json")
    field: str = "text"
    encoding: Encoding = "utf-8"

    def documents(self, files: list[Path]) -> Iterator[Document]:
        for path in files:
            with open_text(path, self.encoding) as file:
                yield from self._lines(file, path)

    def _lines(self, file: TextIO, path: Path) -> Iterator[Document]:
        for number in itertools.count(1):
            if not (line := file.readline(MOST_CHARACTERS + 1)):
                return
            where = f"{path}, line {number}"
            _refuse_large(line, where)
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                _refuse_nul(line, path, self.encoding)
                reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
                raise UsageError(f"{where} is not JSON ({reason}): {line[:60].strip()!r}") from None
            yield document_in(record, self.field, where)


class Parquet(_AtPath, TextSource, kind="parquet"):
    suffixes = (".parquet", ".pq")
    field: str = "text"

    def documents(self, files: list[Path]) -> Iterator[Document]:
        import pyarrow.parquet

        for path in files:
            refuse_lfs_pointer(path)
            try:
                with reading(path), pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                    if self.field not in (columns := file.schema_arrow.names):
                        document_in(dict.fromkeys(columns), self.field, str(path))
                    batches = file.iter_batches(256, columns=[self.field], use_threads=False)
                    for row, record in enumerate(itertools.chain.from_iterable(b.to_pylist() for b in batches), 1):
                        yield document_in(record, self.field, f"{path}, row {row}")
            except pyarrow.ArrowException as error:
                raise UsageError(f"{path} is truncated, or is not Parquet: {error}") from None


class TokenFiles(_AtPath, kind="tokens"):
    suffixes = (".bin", ".npy")
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    vocab_size: int | None = Field(default=None, ge=2)

    def files(self) -> tuple[list[Path], list[Path]]:
        """nanoGPT and llm.c keep their validation files beside the rest, named `val`."""
        train, val = super().files()
        named = [file for file in train if {"val", "valid", "validation"} & set(_words(file))]
        if not named or len(named) == len(train):
            return train, val
        if not val and self.val_fraction is not None:
            raise UsageError(f"data.val_fraction has no effect, since {named[0]} is for validation.")
        log.info(f"{named[0].name} is validation data by its name, and is not trained on.")
        return [file for file in train if file not in named], val or named


def _words(file: Path) -> list[str]:
    return "".join(letter if letter.isalpha() else " " for letter in file.stem.lower()).split()


def document_in(record: object, field: str, where: str) -> list[str]:
    """The text in a record's field, as a document of one piece."""
    if not isinstance(record, Mapping):
        raise UsageError(f"{where} is a {type(record).__name__}, and should be an object with the field {field!r}.")
    if field not in record:
        present = ", ".join(itertools.islice(record, 30)) or "none"
        raise UsageError(f"{where} has no field {field!r}. Its fields are: {present}. Choose one with data.field.")
    if not isinstance(text := record[field], str):
        found = "null" if text is None else f"of type {type(text).__name__}"
        raise UsageError(f"{where}: the field {field!r} is {found}, and should be text.")
    _refuse_large(text, where)
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{where} holds {text[error.start]!r}, which is half of a character.") from None
    return [text]


def _refuse_large(text: str, where: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"{where} is over the limit of {MOST_CHARACTERS:,} characters. A text file has no limit.")
