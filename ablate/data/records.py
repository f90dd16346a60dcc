"""Files of records, each of which holds a document: JSON, CSV and Parquet.

A reader yields each record with its place in the file, for messages.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TextIO

from ablate.data.files import format_of, open_text, reading, refuse_lfs_pointer, refuse_nul
from ablate.errors import UsageError

# For a record, which has to be held whole. A text file is streamed.
MOST_CHARACTERS = 100_000_000
_DELIMITERS = ",\t;|"


class Record(NamedTuple):
    fields: object
    where: str


def json_records(path: Path, encoding: str) -> Iterator[Record]:
    """One record on each line, or those of a .json file that is one array."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(_lines(file, path, encoding), start=1):
            if line.isspace():
                continue
            if format_of(path) == ".json" and line.lstrip().startswith("["):
                yield from _json_array(line + file.read(MOST_CHARACTERS), path, number)
                return
            yield Record(_parsed(line, path, number), f"{path}, line {number}")


def _json_array(text: str, path: Path, first_line: int) -> Iterator[Record]:
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"{path} is one array of over {MOST_CHARACTERS:,} characters. Put each record on a line.")
    array = _parsed(text, path, first_line)
    assert isinstance(array, list)
    for number, fields in enumerate(array, start=1):
        yield Record(fields, f"{path}, record {number}")


def _parsed(text: str, path: Path, first_line: int) -> object:
    try:
        return json.loads(text.rstrip("\n"))
    except json.JSONDecodeError as error:
        number = first_line + error.lineno - 1
        line = text.split("\n")[error.lineno - 1]
        reason = f"{error.msg} at column {error.colno}"
        raise UsageError(
            f"{path}, line {number} is not JSON ({reason}): {line[:60].strip()!r}. "
            "A file has to hold one record on each line, or be a .json file of one array of records."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}, line {first_line} is not JSON ({error}).") from None


def starts_with_json_lines(text: str) -> bool:
    lines = text.lstrip().split("\n", 2)[:2]
    try:
        return len(lines) == 2 and all(isinstance(json.loads(line), dict) for line in lines)
    except (ValueError, RecursionError):
        return False


def csv_records(path: Path, encoding: str, field: str, quoting: bool) -> Iterator[Record]:
    """The rows under a header. A row whose quotes or number of values are wrong is refused, and never mended."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    with open_text(path, encoding) as file:
        rows = _csv_rows(_lines(file, path, encoding), path, field, quoting)
        _, columns = next(rows, (0, [field]))  # an empty file has no rows
        if field not in columns:
            present = ", ".join(repr(column[:40]) for column in columns[:30])
            raise UsageError(
                f"{path} has no column {field!r}. Its first line has to name the columns, and names: {present}. "
                "Choose one with data.field."
            )
        if columns.count(field) > 1:
            raise UsageError(f"{path} has more than one column {field!r}. Rename the others.")
        for number, values in rows:
            where = f"{path}, line {number}"
            if len(values) != len(columns):
                raise UsageError(
                    f"{where} does not have one value for each column: it has {len(values)}, and the header has "
                    f"{len(columns)}. A value that holds the delimiter or a newline has to be in double quotes."
                )
            yield Record(dict(zip(columns, values, strict=True)), where)


def _csv_rows(lines: Iterator[str], path: Path, field: str, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, after the number of the line that it starts on."""
    first = next(lines, "")
    if re.fullmatch(r"sep=.\n", first):  # a hint for Excel
        first = "\n"
    lines, ahead = itertools.tee(itertools.chain([first], lines))
    header = next((line for line in ahead if line.strip()), "")
    del ahead  # or it would keep every line
    reader = csv.reader(
        lines,
        delimiter=_delimiter(header, path, field),
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        strict=True,
    )
    number = 1
    try:
        for values in reader:
            if any(map(str.strip, values)):
                yield number, values
            number = reader.line_num + 1
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        raise UsageError(
            f"{path}, line {number} has a quoted value that is not closed where it should be ({reason}). "
            "If the file's quotes are ordinary characters, set data.quoting=false."
        ) from None


def _delimiter(header: str, path: Path, field: str) -> str:
    """The one that makes the field a column of the header. The suffix decides where several do, or none."""
    usual = "\t" if format_of(path) == ".tsv" else ","
    for delimiter in usual + _DELIMITERS:
        if field in next(csv.reader([header], delimiter=delimiter)):
            return delimiter
    return usual


def parquet_records(path: Path, field: str) -> Iterator[Record]:
    import pyarrow.parquet

    refuse_lfs_pointer(path)
    try:
        with reading(path), pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if field not in (columns := file.schema_arrow.names):
                document_in(dict.fromkeys(columns), field, str(path))
            batches = file.iter_batches(256, columns=[field], use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, fields in enumerate(rows, start=1):
                yield Record(fields, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is truncated, or is not Parquet: {error}") from None


def _lines(file: TextIO, path: Path, encoding: str) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := file.readline(MOST_CHARACTERS + 1)):
            return
        if len(line) > MOST_CHARACTERS:
            raise _too_large(f"{path}, line {number}")
        refuse_nul(line, path, encoding)
        yield line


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
    if len(text) > MOST_CHARACTERS:
        raise _too_large(where)
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{where} holds {text[error.start]!r}, which is half of a character.") from None
    return [text]


def _too_large(where: str) -> UsageError:
    return UsageError(f"{where} is over the limit of {MOST_CHARACTERS:,} characters. A text file has no limit.")
