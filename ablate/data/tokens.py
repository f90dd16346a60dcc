"""Token files, mapped without copying: raw ids, llm.c's shards and .npy."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ablate.data.files import reading, refuse_lfs_pointer
from ablate.data.text import stretches
from ablate.errors import UsageError

# llm.c's header is 256 int32: a magic number, a version and the number of tokens.
_HEADER_BYTES = 1024
_HEADERS = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_READ_WHOLE = 1 << 28  # bytes; more than this is sampled, so that a run starts at once
_SAMPLED = 1 << 20  # tokens


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype
    offset: int
    length: int
    modified: int = 0

    @classmethod
    def open(cls, path: Path, dtype: str | None) -> "Shard":
        """`dtype` is what the user says it holds."""
        refuse_lfs_pointer(path)
        with reading(path):
            declared = _npy(path) if path.suffix.lower() == ".npy" else _with_header(path)
            size, modified = path.stat().st_size, path.stat().st_mtime_ns
        if declared and dtype and declared.dtype != dtype:
            raise UsageError(f"data.dtype={dtype}, but {path} says that it holds {declared.dtype}.")
        raw = np.dtype(dtype or "uint16")
        shard = declared or cls(path, raw, 0, -(-size // raw.itemsize))
        if size != (expected := shard.offset + shard.length * shard.dtype.itemsize):
            how = "is truncated" if size < expected else "is longer than its header says"
            raise UsageError(f"{path} {how}: it has {size:,} bytes, and {shard.length:,} tokens take {expected:,}.")
        if not shard.length:
            raise UsageError(f"{path} is empty.")
        return replace(shard, modified=modified)


def _npy(path: Path) -> Shard:
    try:
        array = np.lib.format.open_memmap(path, "r")  # refuses pickled objects
    except (ValueError, EOFError, TokenError) as error:
        raise UsageError(f"{path} is truncated, or is no .npy of token ids: {error}") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UsageError(f"{path} should hold integers in row order, and holds {array.dtype} of shape {array.shape}.")
    return Shard(path, array.dtype, array.offset, array.size)


def _with_header(path: Path) -> Shard | None:
    magic, version, length = map(int, [*np.fromfile(path, "<i4", 3), 0, 0, 0][:3])
    if magic not in dict(_HEADERS.keys()):
        return None
    if (magic, version) not in _HEADERS:
        raise UsageError(f"{path} has llm.c's header in version {version}, which ablate does not know.")
    return Shard(path, np.dtype(_HEADERS[magic, version]), _HEADER_BYTES, length)


def _map(shard: Shard) -> np.ndarray:
    return np.asarray(np.memmap(shard.path, shard.dtype, "r", shard.offset, shard.length))


class Tokens:
    """Shards as one sequence that can be sliced. Every id that is read is checked against the vocabulary."""

    def __init__(self, shards: Sequence[Shard], vocab_size: int) -> None:
        self.shards, self.vocab_size = shards, vocab_size
        self._mapped = functools.lru_cache(maxsize=256)(_map)  # each map holds a file descriptor
        self._starts = [0, *itertools.accumulate(shard.length for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        parts = list(self._parts(span))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.int64, casting="unsafe")

    def _parts(self, span: slice) -> Iterator[np.ndarray]:
        start, stop, _ = span.indices(len(self))
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            shard, first = self.shards[index], self._starts[index]
            part = self._mapped(shard)[start - first : stop - first]
            if part.max() >= self.vocab_size or (part.dtype.kind == "i" and part.min() < 0):
                at = int(np.argmax((part >= self.vocab_size) | (part < 0)))
                raise UsageError(
                    f"{shard.path} has the token id {part[at]} at position {start - first + at:,}, beyond the "
                    f"vocabulary of {self.vocab_size:,}. Name the tokenizer that made it, as in tokenizer=gpt2, "
                    "or set data.vocab_size or data.dtype."
                )
            yield part
            start, index = start + len(part), index + 1

    def split(self, at: int) -> tuple["Tokens", "Tokens"]:
        before, after = [], []
        for shard, first in zip(self.shards, self._starts, strict=False):
            kept = min(max(at - first, 0), shard.length)
            if kept:
                before.append(replace(shard, length=kept))
            rest = replace(shard, offset=shard.offset + kept * shard.dtype.itemsize, length=shard.length - kept)
            if rest.length:
                after.append(rest)
        return Tokens(before, self.vocab_size), Tokens(after, self.vocab_size)

    def fingerprint(self) -> str:
        """Of the ids, whatever their format. Of a large set, it takes a sample and the files' times instead."""
        hasher = hashlib.sha256(str(len(self)).encode())
        spans = [slice(start, start + _SAMPLED) for start in range(0, len(self), _SAMPLED)][: _READ_WHOLE // _SAMPLED]
        if 4 * len(self) > _READ_WHOLE:
            spans = stretches(len(self), _SAMPLED)
            hasher.update(str([shard.modified for shard in self.shards]).encode())
        for span in spans:
            hasher.update(self[span].astype("<u4").tobytes())
        return hasher.hexdigest()
