"""How noisy a comparison is likely to be, before any run says so."""

import math

from ablate.method.plan import USUAL_PAIRED_SD

_SMALL, _LARGE = 1e6, 85e6  # non-embedding parameters
_LARGE_PAIRED_SD = 0.0018  # from the SD of 0.00125 between repeated runs in modded-nanogpt's records


def usual_paired_sd(params: int) -> float:
    """In nats per token. Between the two sizes at which it is known, it is taken to follow a power law."""
    place = math.log(min(max(params, _SMALL), _LARGE) / _SMALL) / math.log(_LARGE / _SMALL)
    return float(f"{USUAL_PAIRED_SD * (_LARGE_PAIRED_SD / USUAL_PAIRED_SD) ** place:.2g}")
