"""Finding the parts of a held-out text that nearly repeat the training text.

A shingle is a short run of bytes or tokens. Whether one is sampled depends on its content alone, so both texts sample
the same ones, and the share of a passage's shingles that training has is its containment (Broder 1997). The training
text is read once and the held-out text twice. Memory holds the held-out text's sample, which thins as that text grows.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ablate.data.tokens import Tokens
from ablate.spec import digest
from ablate.store.files import Damaged, Stored, unless_read_only
from ablate.terminal import byte_progress

log = logging.getLogger(__name__)

Ids = Tokens | np.ndarray  # bytes or tokens
Span = tuple[int, int]

_MOST_SHARED = 0.5  # of a passage's shingles
_SECTION = 1 << 16  # a longer document is judged in sections of this length
_SHORTEST_PASSAGE = 1 << 10  # and each section also in passages
_SHINGLES_IN_A_PASSAGE = 16  # at least
_MOST_SHINGLES = 1 << 23  # of the held-out text
_BLOCK = 1 << 18
_WORTH_KEEPING = 1 << 22  # smaller texts are searched in a moment
_LOUD = 1 << 28  # from this size on the search takes long enough to be announced
_ODD = np.uint64(0x9E3779B97F4A7C15)


class NearCopies(Stored):
    """A file of the cache's `copies` folder. To change how they are found, raise its format."""

    spans: list[Span]


def near_copies(held_out: Ids, train: Tokens, separator: int | None, cache: Path, key: object) -> tuple[Span, ...]:
    """`find_near_copies`, kept in the cache. `key` changes whenever either text does."""
    if len(train) + len(held_out) < _WORTH_KEEPING:
        return tuple(find_near_copies(held_out, train, separator))
    path = cache / "copies" / f"{digest(NearCopies.latest_format, key, separator)[:16]}.json"
    with suppress(FileNotFoundError, Damaged):
        return tuple(NearCopies.read(path).spans)
    found = NearCopies(spans=find_near_copies(held_out, train, separator))
    with unless_read_only():
        found.write(path)
    return tuple(found.spans)


def find_near_copies(held_out: Ids, train: Tokens, separator: int | None) -> list[Span]:
    """The documents, and passages of documents, of which training has over half. They are in order, and apart."""
    if len(train) > _LOUD:
        log.info("Looking for near copies of the training text in the held-out text.")
    sampler = _Sampler.for_texts(len(held_out), len(train), train.vocab_size)
    blocks = list(_blocks(held_out, separator))
    shingles = _distinct(np.concatenate([_distinct(sampler.sample(held_out, *block)[1]) for block in blocks]))
    is_trained = _are_in(shingles, train, sampler)
    passage = max(_SHORTEST_PASSAGE, _SHINGLES_IN_A_PASSAGE * sampler.spacing)
    spans: list[Span] = []
    for start, stop in blocks:
        places, hashes = sampler.sample(held_out, start, stop)
        is_shared = is_trained[np.searchsorted(shingles, hashes)]
        documents = np.union1d([0], np.flatnonzero(held_out[start:stop] == separator))
        # A shingle that runs into the next document says nothing about either.
        ends = np.append(documents[1:], len(held_out) - start)[np.searchsorted(documents, places, "right") - 1]
        is_inside = places + sampler.length <= ends
        for length in (_SECTION, passage):
            edges = _cut_every(length, documents, stop - start)
            part = np.searchsorted(edges, places[is_inside], "right") - 1
            shared = np.bincount(part, is_shared[is_inside], len(edges) - 1)
            for index in np.flatnonzero(shared > _MOST_SHARED * np.bincount(part, minlength=len(edges) - 1)):
                spans.append((start + int(edges[index]), start + int(edges[index + 1])))
    return merged(spans)


def merged(spans: list[Span]) -> list[Span]:
    """Spans that touch or overlap, as one."""
    apart: list[Span] = []
    for start, stop in sorted(spans):
        if apart and start <= apart[-1][1]:
            apart[-1] = apart[-1][0], max(stop, apart[-1][1])
        else:
            apart.append((start, stop))
    return apart


@dataclass(frozen=True)
class _Sampler:
    length: int  # of a shingle, in ids
    dtype: type
    spacing: int  # about one shingle in so many is sampled

    @classmethod
    def for_texts(cls, held_out: int, train: int, vocab_size: int) -> "_Sampler":
        """A shingle is some 50 bytes of text, whatever the size of a token."""
        length = 48 if vocab_size <= 1024 else 24 if vocab_size <= 8192 else 12
        for_speed = min(32, train >> 24)
        spacing = max(4, for_speed, -(-held_out // _MOST_SHINGLES))
        return cls(length, np.uint8 if vocab_size <= 256 else np.uint16, spacing)

    def sample(self, ids: Ids, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The sampled shingles that begin in a block: their places in it, and their hashes."""
        block: np.ndarray = np.ascontiguousarray(ids[start : stop + self.length - 1].astype(self.dtype, copy=False))
        count = len(block) - self.length + 1
        if count < 1:
            return np.zeros(0, np.int64), np.zeros(0, np.uint64)
        per_word = 8 // block.itemsize
        words = np.ndarray(len(block) - per_word + 1, "<u8", block.data, strides=block.strides)  # one at every id
        is_sampled = words[:count] * _ODD < np.uint64(2**64 // self.spacing)
        is_sampled[1:] &= ~is_sampled[:-1]  # or a run of spaces would be sampled at every place
        places = np.flatnonzero(is_sampled)
        hashes = np.zeros(len(places), np.uint64)
        for offset in range(0, self.length, per_word):
            hashes = (hashes ^ hashes >> np.uint64(32) ^ words[places + offset]) * _ODD
        return places, hashes


def _distinct(hashes: np.ndarray) -> np.ndarray:
    """In order. numpy's own `unique` takes many times as long on such values."""
    hashes = np.sort(hashes)
    return np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])


def _are_in(shingles: np.ndarray, train: Tokens, sampler: _Sampler) -> np.ndarray:
    """For each of these sorted hashes, whether the training text has it."""
    is_trained = np.zeros(len(shingles), bool)
    bits = (16 * len(shingles) + 1).bit_length()
    shift = np.uint64(64 - bits)
    may_be_wanted = np.zeros(1 << bits, bool)  # by a hash's first bits, which spares most of the searches
    may_be_wanted[shingles >> shift] = True
    with byte_progress("looking for copies", len(train)) as advance:
        for start in range(0, len(train), _BLOCK):
            _, hashes = sampler.sample(train, start, start + _BLOCK)
            hashes = np.sort(hashes[may_be_wanted[hashes >> shift]])
            places = np.searchsorted(shingles, hashes).clip(max=len(shingles) - 1)
            is_trained[places[shingles[places] == hashes]] = True
            advance(_BLOCK)
    return is_trained


def _blocks(ids: Ids, separator: int | None) -> Iterator[Span]:
    """A block ends with a document, unless that document is longer than a block."""
    start = 0
    while start < len(ids):
        stop = min(start + _BLOCK, len(ids))
        if stop < len(ids) and len(later := np.flatnonzero(ids[start + 1 : stop] == separator)):
            stop = start + 1 + int(later[-1])
        yield start, stop
        start = stop


def _cut_every(length: int, documents: np.ndarray, stop: int) -> np.ndarray:
    """The edges of the documents' parts. A document's last part takes its remainder."""
    ends = np.append(documents[1:], stop)
    is_long = ends - documents >= 2 * length
    pairs = zip(documents[is_long], ends[is_long], strict=True)
    inner = [np.arange(start + length, end - length + 1, length) for start, end in pairs]
    return np.sort(np.concatenate([documents, [stop], *inner]))
