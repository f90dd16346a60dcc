"""The text cache: a source's documents, cleaned and split once, for any tokenizer.

train.txt and val.txt hold UTF-8 documents, each after the byte 0xFF, which UTF-8 never uses.
"""

import hashlib
import logging
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ablate.data.sources import Document, Source
from ablate.errors import UsageError
from ablate.records.files import Stored, locked, remove, remove_drafts, staged, write_text
from ablate.spec import digest

log = logging.getLogger(__name__)

SEPARATOR = b"\xff"
_ENTRY = struct.Struct("<HQ")  # a document's bucket, and its size with the separator
_BUCKETS = 2**16
_STRETCHES = 32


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

    def validation(self, limit: int) -> list[str]:
        """The passages to score: all held-out text, or evenly spaced stretches with `limit` bytes in all."""
        size = self.meta.val_size
        count, length = (1, size) if size <= limit else (_STRETCHES, limit // _STRETCHES)
        passages = []
        with self.val.open("rb") as file:
            for index in range(count):
                file.seek(index * size // count)
                # A stretch may begin or end inside a character.
                passages += [part.decode(errors="ignore") for part in file.read(length).split(SEPARATOR)]
        return list(filter(None, passages))


def split_text(source: Source) -> SplitText:
    """Read and split the source, unless its files are as they were when that was last done."""
    cache, files = Path(source.cache_dir).expanduser().absolute(), source.files()
    fields = {key: value for key, value in source.dump().items() if key not in source.not_content}
    stamp = digest(TextMeta.latest_format, fields, [_stamp(file) for file in files])[:24]
    pointer = cache / "sources" / stamp
    if found := _follow(pointer, cache):
        return found
    with locked(cache / "lock", lambda: log.info("Another command is preparing data; waiting.")):
        if found := _follow(pointer, cache):
            return found
        remove_drafts(cache)
        log.info(f"Preparing {source.name} in {cache}")
        with staged(cache / "new") as draft:
            draft.mkdir()
            meta = _prepare(source, files, draft)
        folder = cache / f"text-{meta.hash}"
        if _open(folder):
            remove(cache / "new")
        else:
            remove(folder)
            (cache / "new").rename(folder)
        write_text(pointer, folder.name)
        return SplitText(folder, meta)


def _stamp(file: Path) -> tuple[str, int, int, int]:
    try:
        status = file.stat()
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _follow(pointer: Path, cache: Path) -> SplitText | None:
    return _open(cache / Path(pointer.read_text()).name) if pointer.exists() else None


def _open(folder: Path) -> SplitText | None:
    if not (folder / "meta.json").exists():
        return None
    text = SplitText(folder, TextMeta.read(folder / "meta.json"))
    for path, size in ((text.train, text.meta.train_size), (text.val, text.meta.val_size)):
        if not path.exists() or path.stat().st_size != size:
            log.warning(f"{path} is missing or cut short, so it is prepared again.")
            return None
    return text


def _prepare(source: Source, files: list[Path], folder: Path) -> TextMeta:
    spool_path, index_path = folder / "spool", folder / "index"
    with spool_path.open("w+b") as spool, index_path.open("w+b") as index:
        sizes, documents = _spool(source.documents(files), spool, index)
        if not documents:
            raise UsageError(f"{source.name} is empty: it holds no text.")
        spool.seek(0)
        index.seek(0)
        with (folder / "train.txt").open("wb") as train, (folder / "val.txt").open("wb") as val:
            if documents == 1:
                _split_by_position(spool, int(sizes.sum()), source.val_fraction, train, val)
            else:
                held_out = _held_out_buckets(sizes, source)
                while entry := index.read(_ENTRY.size):
                    bucket, size = _ENTRY.unpack(entry)
                    _copy(spool, val if bucket in held_out else train, size)
            train_size, val_size = train.tell(), val.tell()
    remove(spool_path)
    remove(index_path)
    meta = TextMeta(
        hash=digest(file_hash(folder / "train.txt"), file_hash(folder / "val.txt"))[:16],
        documents=documents,
        bytes=int(sizes.sum()) - documents,
        train_size=train_size,
        val_size=val_size,
    )
    meta.write(folder / "meta.json")
    return meta


def _spool(documents: Iterable[Document], spool: BinaryIO, index: BinaryIO) -> tuple[np.ndarray, int]:
    """Write the documents out, and count the bytes in each bucket. Equal documents share a bucket."""
    sizes, count, empty = [0] * _BUCKETS, 0, 0
    for document in documents:
        hasher, size = hashlib.sha256(), 0
        for piece in _without_final_newlines(document):
            size += spool.write(piece if size else SEPARATOR + piece)
            hasher.update(piece)
        if not size:
            empty += 1
            continue
        bucket = int.from_bytes(hasher.digest()[:2])
        index.write(_ENTRY.pack(bucket, size))
        sizes[bucket] += size
        count += 1
    if empty and count:
        log.info(f"{empty:,} empty documents are left out.")
    return np.array(sizes), count


def _without_final_newlines(document: Document) -> Iterator[bytes]:
    held = ""
    for piece in document:
        if body := piece.rstrip("\n"):
            yield (held + body).encode()
            held = ""
        held += piece[len(body) :]


def _held_out_buckets(sizes: np.ndarray, source: Source) -> set[int]:
    """Take buckets in order while each brings the held-out share nearer to the wanted one."""
    filled = [int(bucket) for bucket in np.flatnonzero(sizes)]
    if len(filled) == 1:
        raise UsageError(f"{source.name}: its documents are copies of one text, so none can be held out.")
    missing, taken = source.val_fraction * sizes.sum(), set[int]()
    for bucket in filled:
        if sizes[bucket] < 2 * missing and len(taken) < len(filled) - 1:
            taken.add(bucket)
            missing -= sizes[bucket]
    taken = taken or {min(filled, key=lambda bucket: sizes[bucket])}
    share = sizes[list(taken)].sum() / sizes.sum()
    if not 0.5 < share / source.val_fraction < 2:
        log.warning(
            f"Whole documents are held out, which makes {share:.1%} of {source.name} "
            f"where data.val_fraction asks for {source.val_fraction:.1%}."
        )
    return taken


def _split_by_position(spool: BinaryIO, size: int, fraction: float, train: BinaryIO, val: BinaryIO) -> None:
    _copy(spool, train, 1 + int((size - 1) * (1 - fraction)))
    while (byte := spool.read(1)) and byte[0] >> 6 == 0b10:  # finish the character
        train.write(byte)
    val.write(SEPARATOR + byte)
    _copy(spool, val, size - spool.tell())


def _copy(source: BinaryIO, target: BinaryIO, size: int) -> None:
    while size:
        size -= target.write(source.read(min(size, 1 << 22)))


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
