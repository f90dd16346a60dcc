"""Refusing validation text that the user names, where it is a copy of the training text.

A sample of it is looked for among the training tokens, so the two may differ in format, encoding and order.
"""

import filecmp
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ablate.data.corpus import Corpus
from ablate.data.files import find_files, reading
from ablate.data.scored_tasks import sample_of_val_set
from ablate.data.sources import Source, TextSource, TokenFiles
from ablate.data.text import passages, split_text, stretches
from ablate.data.tokens import Shard, Tokens
from ablate.errors import UsageError

_SAMPLE = 1 << 17  # bytes of a text, or tokens of token files
_WINDOW = 128  # tokens in a row, which two texts do not share by chance
_WEIGHTS = np.random.default_rng(0).integers(2**64, size=_WINDOW, dtype=np.uint64)  # of a window's hash
_MOST_SHARED = 0.5


def refuse_copy_in_val_path(corpus: Corpus, data: Source) -> None:
    if isinstance(data, TokenFiles):
        files = data.files()
        if not files.val:
            return
        label = f"data.val_path={data.val_path}" if data.val_path else str(files.val[0])
        _refuse_equal_files(label, files.val, files.train)
        tokens = Tokens([Shard.open(file, data.dtype, corpus.vocab_size) for file in files.val], corpus.vocab_size)
        _refuse_shared(label, np.concatenate([tokens[span] for span in stretches(len(tokens), _SAMPLE)]), corpus)
    elif isinstance(data, TextSource) and corpus.codec and (val_path := getattr(data, "val_path", None)):
        # Whole documents that are in both have been left out of training. This finds excerpts and edited copies.
        sample = list(passages(split_text(data).val, _SAMPLE))
        _refuse_shared(f"data.val_path={val_path}", corpus.codec.encode(sample), corpus)


def refuse_copy_in_val_set(corpus: Corpus, data: Source, name: str, path: str) -> None:
    if corpus.task or corpus.codec is None:
        return  # such a run takes no val_sets at all
    label = f"val_sets.{name}={path}"
    sample = sample_of_val_set(name, path, data, _SAMPLE)
    if path != "stdlib":
        _refuse_equal_files(label, find_files(f"val_sets.{name}", path), data.files().train)
    _refuse_shared(label, corpus.codec.encode(sample), corpus)


def _refuse_equal_files(label: str, scored: Sequence[Path], trained: Sequence[Path]) -> None:
    """This holds for a corpus of any size, whereas only a part of a large one is searched for tokens."""
    trained_by_size: dict[int, list[Path]] = {}
    for file in trained:
        trained_by_size.setdefault(_size(file), []).append(file)
    for file in scored:
        if _size(file) < _SAMPLE:
            continue  # two folders of code may well share a licence
        for other in trained_by_size.get(_size(file), []):
            with reading(file):
                is_copy = filecmp.cmp(file, other, shallow=False)
            if is_copy:
                raise UsageError(f"{label}: {file} is a copy of {other}, which is trained on. Name text that is not.")


def _size(file: Path) -> int:
    with reading(file):
        return file.stat().st_size


def _refuse_shared(label: str, sample: np.ndarray, corpus: Corpus) -> None:
    sample = sample.astype(np.uint32)
    share = max(_share_of_windows(sample, corpus.train), _share_of_documents(sample, corpus))
    if share > _MOST_SHARED:
        raise UsageError(
            f"{label} is a copy of the training text: about {share:.0%} of it is also in {corpus.label}. "
            "Name text that is not trained on."
        )


def _share_of_windows(sample: np.ndarray, train: Tokens) -> float:
    """The training tokens are cut into windows. In a copy, one of any _WINDOW windows in a row is among those."""
    if len(sample) < 2 * _WINDOW:
        return 0
    trained = np.concatenate([_in_rows(piece).astype(np.uint64) @ _WEIGHTS for piece in train.survey()])
    windows = np.lib.stride_tricks.sliding_window_view(sample.astype(np.uint64), _WINDOW)
    is_trained = np.isin(windows @ _WEIGHTS, trained)
    return float(_in_rows(is_trained).any(axis=1).mean())


def _in_rows(values: np.ndarray) -> np.ndarray:
    return values[: len(values) // _WINDOW * _WINDOW].reshape(-1, _WINDOW)


def _share_of_documents(sample: np.ndarray, corpus: Corpus) -> float:
    """Documents that are too short to be sure to hold a window are compared whole."""
    if corpus.separator is None:
        return 0
    documents = list(_short_documents(sample, corpus.separator))
    if not documents:
        return 0
    unseen = set(documents)
    for piece in corpus.train.survey():
        unseen.difference_update(_short_documents(piece.astype(sample.dtype), corpus.separator))
    return sum(len(document) for document in documents if document not in unseen) / sample.nbytes


def _short_documents(tokens: np.ndarray, separator: int) -> Iterator[bytes]:
    starts = np.flatnonzero(tokens == separator)
    stops = np.append(starts, len(tokens))[1:]
    is_short = stops - starts < 4 * _WINDOW
    for start, stop in zip(starts[is_short].tolist(), stops[is_short].tolist(), strict=True):
        yield tokens[start:stop].tobytes()
