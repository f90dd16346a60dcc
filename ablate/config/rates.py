"""The learning rate that a size for GPUs starts from, in a single run and in a sweep's search alike.

It errs low, since the loss rises gently below the best rate and steeply above it. docs/options.md has the evidence.
"""

import math
from typing import NamedTuple


class _Size(NamedTuple):
    width: int
    batch: int  # tokens
    rate: float  # at that batch


# The sizes for a CPU are here as base models. Their own files give the same rates, whatever the batch.
_SIZES = {
    "micro": _Size(64, 8 * 32, 8e-3),
    "tiny": _Size(128, 16 * 128, 4e-3),
    "10m": _Size(384, 64 * 512, 2e-3),
    "40m": _Size(512, 128 * 1024, 1.5e-3),
    "124m": _Size(768, 512 * 1024, 1e-3),
    "350m": _Size(1024, 512 * 1024, 6e-4),
    "1b": _Size(2048, 512 * 2048, 4e-4),
}


def starting_rate(size: str, batch: int, base_width: int | None) -> float:
    """A smaller batch than the size's own lowers the rate by the root of their ratio, and a larger one leaves it.

    muP scales the rate itself, so there the size is the base model's: the narrowest with at least its width.
    """
    known = _SIZES[size]
    if base_width is not None:
        known = next((other for other in _SIZES.values() if other.width >= base_width), _SIZES["1b"])
    rate = known.rate * math.sqrt(min(1, batch / known.batch))
    return float(f"{rate:.2g}")
