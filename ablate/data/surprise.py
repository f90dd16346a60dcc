"""Whether a batch is odd in itself, whatever any model made of it."""

from collections.abc import Callable

import numpy as np

from ablate.data.tasks import Batch

_COUNTED, _COMPARED = 24, 24  # batches
_MOST_TOKENS = 1 << 17  # of each of those
_SPREADS = 5
_SD_PER_MEDIAN_DEVIATION = 1.4826  # of a normal distribution


def is_unusual(batch_at: Callable[[int], Batch], step: int, vocab_size: int) -> bool:
    """A bigram model is fitted to other batches. This batch is unusual if its loss is far from that of further ones."""

    def pairs_at(step: int, most: int | None = _MOST_TOKENS) -> np.ndarray:
        """Each two neighbouring tokens, as one number."""
        tokens = batch_at(step)[0]
        return np.asarray((tokens[:, :-1] * vocab_size + tokens[:, 1:]).ravel()[:most])

    counted = np.concatenate([pairs_at(step + n) for n in range(1, _COUNTED + 1)])
    known_pairs, pair_counts = np.unique(counted, return_counts=True)
    token_counts = np.bincount(counted // vocab_size, minlength=vocab_size)

    def loss(pairs: np.ndarray) -> float:
        first, second = np.divmod(pairs, vocab_size)
        place = np.searchsorted(known_pairs, pairs).clip(max=len(known_pairs) - 1)
        seen = np.where(known_pairs[place] == pairs, pair_counts[place], 0)
        unigram = (token_counts[second] + 0.5) / (len(counted) + vocab_size / 2)
        probability = (seen + unigram) / (token_counts[first] + 1)
        return float(-np.log(probability).mean())

    usual = np.array([loss(pairs_at(step + _COUNTED + n)) for n in range(1, _COMPARED + 1)])
    spread = _SD_PER_MEDIAN_DEVIATION * np.median(abs(usual - np.median(usual)))
    return bool(abs(loss(pairs_at(step, None)) - np.median(usual)) > _SPREADS * spread)
