"""Batches as a function of the seed and the step, and of nothing else."""

import functools

import numpy as np

from ablate.data.corpus import Corpus
from ablate.data.tasks import IGNORE, Batch
from ablate.spec import derive_seed


def training_batch(corpus: Corpus, seed: int, step: int, batch_size: int, seq_len: int) -> Batch:
    """Each epoch cuts the tokens into windows, and takes each window once in a shuffled order."""
    if corpus.task:
        return corpus.task.batch(derive_seed(seed, "task", step), batch_size, seq_len)
    n_windows, slack = divmod(len(corpus.train) - 1, seq_len)
    rows = np.empty((batch_size, seq_len + 1), np.int64)
    for row, draw in zip(rows, range((step - 1) * batch_size, step * batch_size), strict=True):
        epoch, index = divmod(draw, n_windows)
        keys = _keys(seed, epoch)
        start = keys[0] % (slack + 1) + shuffled(index, n_windows, keys) * seq_len
        row[:] = corpus.train[start : start + seq_len + 1]
    return rows[:, :-1], rows[:, 1:]


def validation_set(corpus: Corpus, seq_len: int) -> Batch:
    """Every token of the scored text as a target, once. The separators between passages are not scored."""
    if corpus.task:
        return corpus.task.batch(corpus.task.val_skip, max(16, corpus.task.val_bytes // seq_len), seq_len)
    return windows(corpus.val, corpus.scored, seq_len)


def windows(tokens: np.ndarray, scored: np.ndarray, seq_len: int) -> Batch:
    """Tokens cut into rows, in which each that is scored is a target once."""
    tokens = tokens.astype(np.int64)
    padding = (0, -(len(tokens) - 1) % seq_len)
    targets = np.where(scored[1:], tokens[1:], IGNORE)
    return (
        np.pad(tokens[:-1], padding).reshape(-1, seq_len),
        np.pad(targets, padding, constant_values=IGNORE).reshape(-1, seq_len),
    )


@functools.lru_cache(maxsize=8)
def _keys(seed: int, epoch: int) -> tuple[int, ...]:
    return tuple(derive_seed(seed, "batches", epoch, round_) for round_ in range(6))


def shuffled(index: int, size: int, keys: tuple[int, ...]) -> int:
    """Where a permutation of range(size) sends `index`: a Feistel network, so no table grows with the data."""
    half = max(2, -(-(size - 1).bit_length() // 2))
    while True:
        left, right = divmod(index, 1 << half)
        for key in keys:
            mixed = (right ^ key) * 0x9E3779B97F4A7C15 % 2**64
            mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64
            left, right = right, left ^ mixed >> (64 - half)
        index = left << half | right
        if index < size:
            return index
