"""The text cache: a source's documents, read and split once, for any tokenizer.

train.txt and val.txt hold UTF-8 documents, each after the byte 0xFF, which UTF-8 never uses.
"""

import hashlib
import logging
import os
import struct
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ablate.data.files import NotInEncoding, stamp
from ablate.data.sources import DataFiles, Document, TextSource
from ablate.errors import UsageError
from ablate.spec import digest
from ablate.store.files import Stored, draft_for, locked, put_in_place, remove_drafts, write_text
from ablate.terminal import byte_progress

log = logging.getLogger(__name__)

SEPARATOR = b"\xff"
_ENTRY = struct.Struct("<HQ")  # a document's bucket, and its size with the separator
_BUCKETS = 2**16
FIRST_STRETCHES = 32  # that version 1 of the scoring took, whose text is still part of each run's hash


class TextMeta(Stored):
    hash: str
    documents: int
    bytes: int
    train_size: int
    val_size: int


@dataclass(frozen=True)
class SplitText:
    folder: Path
    meta: TextMeta

    @property
    def train(self) -> Path:
        return self.folder / "train.txt"

    @property
    def val(self) -> Path:
        return self.folder / "val.txt"


def stretches(size: int, limit: int, count: int = FIRST_STRETCHES, skip: int = 0) -> list[slice]:
    """All of `size` items, or evenly spaced stretches with `limit` items in all.

    They lie just past the stretches that a limit of `skip` would give.
    """
    if skip and skip + limit > size - count:
        raise UsageError(
            f"data.val_skip={skip} and data.val_bytes={limit} need more than the {size:,} that are held out. "
            "Hold out more with data.val_fraction or data.val_path."
        )
    if size <= limit:
        return [slice(0, size)]
    starts = [index * size // count + skip // count for index in range(count)]
    return [slice(start, start + limit // count) for start in starts]


def passages(path: Path, limit: int, count: int = FIRST_STRETCHES, skip: int = 0) -> Iterator[str]:
    """A sample of a cached text: its documents, or the parts of them that lie in its stretches."""
    with path.open("rb") as file:
        for stretch in stretches(path.stat().st_size, limit, count, skip):
            file.seek(stretch.start)
            parts = file.read(stretch.stop - stretch.start).split(SEPARATOR)
            # A stretch may begin or end inside a character.
            yield from filter(None, (part.decode(errors="ignore") for part in parts))


def is_inside_character(byte: int) -> bool:
    """Whether it is a later byte of a character in UTF-8."""
    return byte >> 6 == 0b10


def preparing(cache: Path) -> AbstractContextManager[None]:
    return locked(cache / "lock", lambda: log.info("Another command is preparing data; waiting."))


def _pointer(source: TextSource, files: DataFiles) -> Path:
    """The file that names the source's text, once that is in the cache."""
    of_scoring = ("val_bytes", "val_skip", "max_epochs", "cache_dir")
    fields = {key: value for key, value in source.dump(neutral=False).items() if key not in of_scoring}
    stamps = [list(map(stamp, group)) for group in files]
    return source.cache / "sources" / digest(TextMeta.latest_format, fields, stamps)[:24]


def is_prepared(source: TextSource) -> bool:
    return _follow(_pointer(source, source.files()), source.cache) is not None


def split_text(source: TextSource) -> SplitText:
    """Read and split the source, unless its files are as they were when that was last done."""
    cache = source.cache
    files = source.files()
    pointer = _pointer(source, files)
    if found := _follow(pointer, cache):
        return found
    with preparing(cache):
        if found := _follow(pointer, cache):
            return found
        remove_drafts(cache)
        log.info(f"Preparing {source.label} in {cache}")
        with draft_for(cache / "text") as draft, byte_progress("reading") as advance:
            draft.mkdir()
            try:
                meta = _prepare(source, files, draft, advance)
            except NotInEncoding as error:
                advice = "If it is text, name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
                raise UsageError(f"{error} {advice}") from None
            folder = cache / f"text-{meta.hash}"
            if not _open(folder):
                put_in_place(draft, folder)
        write_text(pointer, folder.name)
        source.on_prepared()
        return SplitText(folder, meta)


def write_documents(documents: Iterable[Document], path: Path) -> None:
    """As the cache holds a text."""
    with path.open("wb") as file:
        for _ in _write(documents, file, lambda size: None):
            pass


def _follow(pointer: Path, cache: Path) -> SplitText | None:
    return _open(cache / Path(pointer.read_text()).name) if pointer.exists() else None


def _open(folder: Path) -> SplitText | None:
    if not (folder / "meta.json").exists():
        return None
    text = SplitText(folder, TextMeta.read(folder / "meta.json"))
    return text if is_whole(text.train, text.meta.train_size) and is_whole(text.val, text.meta.val_size) else None


def is_whole(path: Path, size: int) -> bool:
    whole = path.exists() and path.stat().st_size == size
    if not whole:
        log.warning(f"{path} is missing or cut short, so it is prepared again.")
    return whole


def _prepare(source: TextSource, files: DataFiles, folder: Path, advance: Callable[[int], None]) -> TextMeta:
    with (folder / "train.txt").open("wb") as train, (folder / "val.txt").open("wb") as val:
        named = source.validation_documents(files.val)
        if named is None:
            documents, size = _hold_out(source, source.documents(files.train), train, val, advance)
        else:
            scored = [key for key, _ in _write(named, val, advance)]
            trained = sum(1 for _ in _write(source.documents(files.train), train, advance, taken=set(scored)))
            documents = len(scored) + trained
            size = train.tell() + val.tell() - documents
            if not scored:
                raise UsageError(f"{source.label} is empty: it has no validation text.")
            if not trained:
                raise UsageError(
                    f"{source.label} has no training text: it is empty, or the validation text is a copy of it."
                )
        train_size, val_size = train.tell(), val.tell()
    content = digest(file_hash(folder / "train.txt"), file_hash(folder / "val.txt"))[:16]
    meta = TextMeta(hash=content, documents=documents, bytes=size, train_size=train_size, val_size=val_size)
    meta.write(folder / "meta.json")
    return meta


def _write(
    documents: Iterable[Document], file: BinaryIO, advance: Callable[[int], None], taken: Container[bytes] = ()
) -> Iterator[tuple[bytes, int]]:
    """Write each document that is neither empty nor `taken`, and yield its hash and its size in the file."""
    empty = copies = 0
    for document in documents:
        hasher = hashlib.sha256()
        size = 0
        for piece in (piece.encode() for piece in document if piece):
            size += file.write(piece if size else SEPARATOR + piece)
            hasher.update(piece)
            advance(len(piece))
        if not size:
            empty += 1
        elif hasher.digest() in taken:
            copies += 1
            file.truncate(file.seek(-size, os.SEEK_CUR))
        else:
            yield hasher.digest(), size
    if empty and file.tell():
        log.info(f"Left out {empty:,} empty documents.")
    if copies:
        log.warning(f"Left out {copies:,} training documents that are also in the validation text.")


def _hold_out(
    source: TextSource, documents: Iterable[Document], train: BinaryIO, val: BinaryIO, advance: Callable[[int], None]
) -> tuple[int, int]:
    """Split by buckets of the documents' hashes, so that copies stay together and no list grows with the text.

    Returns the number of documents, and their bytes without the separators.
    """
    sizes = [0] * _BUCKETS
    count = 0
    folder = Path(train.name).parent
    with tempfile.TemporaryFile(dir=folder) as spool, tempfile.TemporaryFile(dir=folder) as index:
        for key, size in _write(documents, spool, advance):
            bucket = int.from_bytes(key[:2])
            index.write(_ENTRY.pack(bucket, size))
            sizes[bucket] += size
            count += 1
        if not count:
            raise UsageError(f"{source.label} is empty: it holds no text.")
        spool.seek(0)
        index.seek(0)
        if count == 1:
            _split_by_position(spool, sum(sizes), source.held_out, train, val)
        else:
            held_out = _held_out_buckets(np.array(sizes), source)
            while entry := index.read(_ENTRY.size):
                bucket, size = _ENTRY.unpack(entry)
                _copy(spool, val if bucket in held_out else train, size)
    return count, sum(sizes) - count


def _held_out_buckets(sizes: np.ndarray, source: TextSource) -> set[int]:
    """Take buckets in order while each brings the held-out share nearer to the wanted one."""
    filled = [int(bucket) for bucket in np.flatnonzero(sizes)]
    if len(filled) == 1:
        raise UsageError(f"{source.label}: its documents are copies of one text, so none can be held out.")
    missing = source.held_out * sizes.sum()
    taken: set[int] = set()
    for bucket in filled:
        if sizes[bucket] < 2 * missing and len(taken) < len(filled) - 1:
            taken.add(bucket)
            missing -= sizes[bucket]
    taken = taken or {min(filled, key=lambda bucket: sizes[bucket])}
    share = sizes[list(taken)].sum() / sizes.sum()
    if not 0.5 < share / source.held_out < 2:
        log.warning(
            f"Whole documents are held out, which makes {share:.1%} of {source.label} "
            f"where data.val_fraction asks for {source.held_out:.1%}."
        )
    return taken


def _split_by_position(spool: BinaryIO, size: int, fraction: float, train: BinaryIO, val: BinaryIO) -> None:
    _copy(spool, train, 1 + int((size - 1) * (1 - fraction)))
    while (byte := spool.read(1)) and is_inside_character(byte[0]):
        train.write(byte)
    val.write(SEPARATOR + byte)
    _copy(spool, val, size - spool.tell())


def _copy(source: BinaryIO, target: BinaryIO, size: int) -> None:
    while size:
        size -= target.write(source.read(min(size, 1 << 22)))


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
