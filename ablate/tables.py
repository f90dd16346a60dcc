"""Tables for the terminal. They fit it, take 100 columns at most, and never break a number."""

import os
import re
from collections.abc import Mapping, Sequence

from rich.cells import cell_len
from rich.text import Text

from ablate.terminal import console

WIDTH, _LEAST_WIDTH = 100, 30
_GAP = "  "
_NARROWEST_TEXT = 24
# A line may end after a space, or within an override after one of these signs where no number is cut.
_PIECES = re.compile(r".+?(?:\s+|[=/]|(?<!\d),|,(?!\d)|$)")

Cells = Sequence[str | Text]


def line_width() -> int:
    is_known = console.is_terminal or "COLUMNS" in os.environ
    return max(_LEAST_WIDTH, min(WIDTH, console.width)) if is_known else WIDTH


def table(columns: Mapping[str, Cells], numeric: Sequence[bool]) -> Text:
    """Numeric columns are flush right. Text wraps, and columns that still do not fit go on below."""
    cells = [[Text(name, "bold"), *map(Text.assemble, column)] for name, column in columns.items()]
    widths = [max(cell.cell_len for cell in column) for column in cells]
    narrowest = [
        width
        if is_number
        else min(width, max(min(_NARROWEST_TEXT, line_width() // 4), *(_longest_piece(cell) for cell in column)))
        for column, width, is_number in zip(cells, widths, numeric, strict=True)
    ]
    blocks = []
    for chosen in _blocks(narrowest):
        fitted = _fitted([widths[index] for index in chosen], [narrowest[index] for index in chosen])
        blocks.append(_lines([cells[index] for index in chosen], fitted, [numeric[index] for index in chosen]))
    return Text("\n\n", no_wrap=True).join(blocks)


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _blocks(widths: Sequence[int]) -> list[list[int]]:
    """The columns of each block. Every block starts with the first column, which names the rows."""
    blocks = [[0]] if widths else []
    for index in range(1, len(widths)):
        if len(blocks[-1]) > 1 and _total([widths[other] for other in [*blocks[-1], index]]) > line_width():
            blocks.append([0])
        blocks[-1].append(index)
    return blocks


def _fitted(widths: list[int], narrowest: Sequence[int]) -> list[int]:
    """Take from the widest text until the table fits."""
    while _total(widths) > line_width() and (spare := [i for i, width in enumerate(widths) if width > narrowest[i]]):
        widths[max(spare, key=widths.__getitem__)] -= 1
    return widths


def _lines(columns: Sequence[Sequence[Text]], widths: Sequence[int], numeric: Sequence[bool]) -> Text:
    lines = []
    for row in zip(*columns, strict=True):
        wrapped = [_wrapped(cell, width) for cell, width in zip(row, widths, strict=True)]
        for depth in range(max(map(len, wrapped))):
            parts = [cell[depth] if depth < len(cell) else Text() for cell in wrapped]
            for part, width, is_number in zip(parts, widths, numeric, strict=True):
                part.pad_left(width - part.cell_len) if is_number else part.pad_right(width - part.cell_len)
            lines.append(Text(_GAP).join(parts))
            lines[-1].rstrip()
    return Text("\n").join(lines)


def _pieces(text: str) -> list[str]:
    """A word too long for half the table is cut, since it is then a path or a name and no number."""
    half = line_width() // 2
    return [piece[start : start + half] for piece in _PIECES.findall(text) for start in range(0, len(piece), half)]


def _longest_piece(cell: Text) -> int:
    return max((cell_len(piece.rstrip()) for piece in _pieces(cell.plain)), default=0)


def _wrapped(cell: Text, width: int) -> list[Text]:
    if cell.cell_len <= width:
        return [cell.copy()]
    breaks, start, end = [], 0, 0
    for piece in _pieces(cell.plain):
        if end > start and cell_len((cell.plain[start:end] + piece).rstrip()) > width:
            breaks.append(start := end)
        end += len(piece)
    lines = list(cell.divide(breaks))
    for line in lines:
        line.rstrip()
    return lines
