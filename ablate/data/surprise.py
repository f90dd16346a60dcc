"""Whether a batch is odd in itself, whatever any model made of it."""

from collections.abc import Callable

import numpy as np

from ablate.data.tasks import Batch

_COUNTED, _COMPARED = 24, 24  # batches
_MOST_TOKENS = 1 << 17  # of each of those
_SPREADS = 5


def is_unusual(batch_at: Callable[[int], Batch], step: int, vocab_size: int) -> bool:
    """By how far its loss under a bigram model of other batches is from what further batches get."""

    def pairs_at(at: int, most: int | None = _MOST_TOKENS) -> np.ndarray:
        tokens = batch_at(at)[0]
        return np.asarray((tokens[:, :-1] * vocab_size + tokens[:, 1:]).ravel()[:most])

    counted = np.concatenate([pairs_at(step + n) for n in range(1, _COUNTED + 1)])
    (known, together), alone = (
        np.unique(counted, return_counts=True),
        np.bincount(counted // vocab_size, None, vocab_size),
    )

    def loss(pairs: np.ndarray) -> float:
        place = np.searchsorted(known, pairs).clip(max=len(known) - 1)
        unigram = (alone[pairs % vocab_size] + 0.5) / (len(counted) + vocab_size / 2)
        return float(
            -np.log((together[place] * (known[place] == pairs) + unigram) / (alone[pairs // vocab_size] + 1)).mean()
        )

    usual = np.array([loss(pairs_at(step + _COUNTED + n)) for n in range(1, _COMPARED + 1)])
    spread = 1.4826 * np.median(abs(usual - np.median(usual)))
    return bool(abs(loss(pairs_at(step, None)) - np.median(usual)) > _SPREADS * spread)
