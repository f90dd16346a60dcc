"""Which parts of a held-out text are scored. That follows from the text alone, so it holds for every tokenizer.

The text is divided into equal lanes, and an amount of it is a stretch from the start of each. So any amount is spread
over all of the text, a larger one holds a smaller one, and what lies past one amount shares nothing with it.
"""

import bisect
import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ablate.data.near_copies import Ids, Span
from ablate.data.text import FIRST_STRETCHES, SEPARATOR, is_inside_character

_MOST_LANES = 128
_SHORTEST_STRETCH = 64  # a smaller amount takes fewer lanes, and not shorter stretches
_LONGEST_WORD = 256
# Tokenizers split here anyway: at a document's start, before white space, and before CJK punctuation.
_WORD_END = re.compile(rb"\xff|(?<=[^\s\xff]) |(?<=\w)[\t\n]|\xe3\x80[\x81\x82]|\xef\xbc\x8c")


class Part(NamedTuple):
    start: int
    stop: int
    is_copy: bool


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Places and amounts are in bytes of a text, and in tokens of token files."""

    ids: Ids
    is_text: bool
    separator: int | None
    amount: int  # data.val_bytes
    skip: int = 0  # data.val_skip
    before: Ids | None = None  # the training text, where the two are one document that was split
    copies: tuple[Span, ...] = ()  # the near copies of training text
    keeps_reserve: bool = True  # whether `--final` draws its text from here

    def read(self, start: int, stop: int) -> np.ndarray:
        """As much as there is. Places below 0 are in the text before."""
        first, last = max(start, 0), min(stop, len(self.ids))
        parts = [self.ids[first:last]] if first < last else []
        if start < 0 and self.before is not None:
            parts.insert(0, self.before[max(0, len(self.before) + start) :])
        return np.concatenate(parts) if parts else self.ids[:1][:0]

    def reach(self, times: int) -> int:
        """The amount that has been passed over or scored, at a multiple. Half of the rest stays for `--final`."""
        size = len(self.ids)
        if self.amount >= size:
            return size
        skip, amount = _rounded(self.skip), _rounded(self.amount)
        most = _rounded((skip + size) // 2) if self.keeps_reserve else size
        return max(skip + amount, min(skip + times * amount, most))

    def stretches(self, times: int) -> list[list[Part]]:
        """Each lane's stretch, divided where a near copy begins or ends."""
        starts, stops = self._lane_ends(_rounded(self.skip)), self._lane_ends(self.reach(times))
        spans = [(self._cut(start), self._cut(stop)) for start, stop in zip(starts, stops, strict=True) if start < stop]
        return [self._divided(start, stop) for start, stop in spans if start < stop]

    def amount_past_first_scoring(self, amount: int) -> int:
        """The amount that holds all which version 1 of the scoring took for this one: it had fewer, longer lanes."""
        if self._lanes < FIRST_STRETCHES:
            return len(self.ids)
        return self._lanes * max(_SHORTEST_STRETCH, amount // FIRST_STRETCHES + 1)

    def starts_a_document_in(self, start: int, stop: int) -> bool:
        if self.separator is None:
            return False
        steps = range(start, stop, 1 << 16)
        return any((self.ids[step : min(stop, step + steps.step)] == self.separator).any() for step in steps)

    @property
    def _lanes(self) -> int:
        """A power of two."""
        return min(_MOST_LANES, 1 << max(0, (len(self.ids) // _SHORTEST_STRETCH).bit_length() - 1))

    def _lane_ends(self, amount: int) -> list[int]:
        """Where each lane's stretch ends. A small amount opens the lanes in an order that spreads any first few."""
        size, lanes = len(self.ids), self._lanes
        starts = [lane * size // lanes for lane in range(lanes)]
        if amount >= size:
            return [*starts[1:], size]
        if amount >= lanes * _SHORTEST_STRETCH:
            return [start + amount // lanes for start in starts]
        bits = lanes.bit_length() - 1
        turns = [int(f"{lane:0{bits}b}"[::-1], 2) for lane in range(lanes)]
        lengths = np.clip(amount - _SHORTEST_STRETCH * np.array(turns), 0, _SHORTEST_STRETCH).tolist()
        return [start + length for start, length in zip(starts, lengths, strict=True)]

    def _cut(self, place: int) -> int:
        """The next end of a word. In text that has none nearby, the next end of a character."""
        if not self.is_text:
            return max(place, 1) if self.before is None else place  # the very first token has no context
        ahead = self.read(place, place + _LONGEST_WORD).tobytes()
        behind = self.read(place - 1, place).tobytes() or SEPARATOR
        if gap := _WORD_END.search(behind + ahead, 1):
            return place + gap.start() - 1
        if place + len(ahead) == len(self.ids) and len(ahead) < _LONGEST_WORD < len(self.ids):
            return len(self.ids)
        return place + len(list(itertools.takewhile(is_inside_character, ahead)))

    def _divided(self, start: int, stop: int) -> list[Part]:
        first = bisect.bisect(self.copies, start - _LONGEST_WORD, key=lambda span: span[1])
        last = bisect.bisect(self.copies, stop, key=lambda span: span[0])
        inner = [min(stop, max(start, self._cut(edge))) for span in self.copies[first:last] for edge in span]
        spans = itertools.pairwise([start, *inner, stop])
        return [Part(*span, is_copy=index % 2 == 1) for index, span in enumerate(spans) if span[0] < span[1]]


def _rounded(amount: int) -> int:
    """A run's hash does not tell apart amounts that differ by less, so they must choose the same text."""
    return amount - amount % FIRST_STRETCHES
