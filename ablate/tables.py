"""Tables for the terminal. They fit it, take 100 columns at most, and never break a number."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len
from rich.text import Text

from ablate.terminal import console

WIDTH = 100
_LEAST_WIDTH = 30
_GAP = "  "
_NARROWEST_TEXT = 24
# A line may end after a space, or within an override after one of these signs where no number is cut.
_PIECES = re.compile(r".+?(?:\s+|[=/]|(?<!\d),|,(?!\d)|$)")

Cells = Sequence[str | Text]


def line_width() -> int:
    is_known = console.is_terminal or "COLUMNS" in os.environ
    return max(_LEAST_WIDTH, min(WIDTH, console.width)) if is_known else WIDTH


@dataclass
class _Column:
    cells: list[Text]  # the first is its title
    is_numeric: bool
    width: int
    narrowest: int


def table(columns: Mapping[str, Cells], numeric: Sequence[bool]) -> Text:
    """Numeric columns are flush right. Text wraps, and columns that still do not fit go on below."""
    measured = [
        _measured(title, cells, is_numeric) for (title, cells), is_numeric in zip(columns.items(), numeric, strict=True)
    ]
    blocks = _blocks(measured) if measured else []
    return Text("\n\n", no_wrap=True).join(_lines(_fitted(block)) for block in blocks)


def _measured(title: str, values: Cells, is_numeric: bool) -> _Column:
    cells = [Text(title, "bold"), *map(Text.assemble, values)]
    width = max(cell.cell_len for cell in cells)
    if is_numeric:
        return _Column(cells, is_numeric, width, narrowest=width)
    readable = min(_NARROWEST_TEXT, line_width() // 4)
    pieces = [cell_len(piece.rstrip()) for cell in cells for piece in _pieces(cell.plain)]
    return _Column(cells, is_numeric, width, narrowest=min(width, max([readable, *pieces])))


def _blocks(columns: list[_Column]) -> list[list[_Column]]:
    """Every block starts with the first column, which names the rows."""
    names, *others = columns
    blocks = [[names]]
    for column in others:
        block = blocks[-1]
        if len(block) == 1 or _fits([member.narrowest for member in [*block, column]]):
            block.append(column)
        else:
            blocks.append([names, column])
    return blocks


def _fitted(block: list[_Column]) -> list[_Column]:
    """Take from the widest text until the block fits."""
    columns = [replace(column) for column in block]  # the first is in other blocks too
    while not _fits([column.width for column in columns]):
        with_room = [column for column in columns if column.width > column.narrowest]
        if not with_room:
            break
        widest = max(with_room, key=lambda column: column.width)
        widest.width -= 1
    return columns


def _fits(widths: list[int]) -> bool:
    return sum(widths) + len(_GAP) * (len(widths) - 1) <= line_width()


def _lines(columns: list[_Column]) -> Text:
    wrapped = [[_wrapped(cell, column.width) for cell in column.cells] for column in columns]
    lines = []
    for row in zip(*wrapped, strict=True):
        for parts in itertools.zip_longest(*row, fillvalue=Text()):
            line = Text(_GAP).join(_padded(part, column) for part, column in zip(parts, columns, strict=True))
            line.rstrip()
            lines.append(line)
    return Text("\n").join(lines)


def _padded(text: Text, column: _Column) -> Text:
    padding = " " * (column.width - text.cell_len)
    return Text.assemble(padding, text) if column.is_numeric else Text.assemble(text, padding)


def _wrapped(cell: Text, width: int) -> list[Text]:
    if cell.cell_len <= width:
        return [cell]
    breaks = []
    start = end = 0
    for piece in _pieces(cell.plain):
        longer_line = (cell.plain[start:end] + piece).rstrip()
        if end > start and cell_len(longer_line) > width:
            breaks.append(end)
            start = end
        end += len(piece)
    lines = list(cell.divide(breaks))
    for line in lines:
        line.rstrip()
    return lines


def _pieces(text: str) -> list[str]:
    """A word too long for half the table is cut, since it is then a path or a name and no number."""
    half = line_width() // 2
    return [piece[start : start + half] for piece in _PIECES.findall(text) for start in range(0, len(piece), half)]
