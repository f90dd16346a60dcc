"""Interpolations by which a default in `conf/` follows the size."""

import math

from omegaconf import OmegaConf


def _part(whole: object, parts: int) -> int:
    # A bad `whole` is reported under its own key, when the config is validated.
    return max(1, int(whole) // parts) if isinstance(whole, int | float) and math.isfinite(whole) else 1


def _root(whole: object) -> int:
    return max(2, math.isqrt(_part(whole, 1)))


def _kv_heads(n_heads: object, group: int) -> int:
    """The fewest key-value heads with at most `group` query heads each, but two where that is possible."""
    heads = _part(n_heads, 1)
    return heads // max(size for size in range(1, group + 1) if heads % size == 0 and size <= max(1, heads // 2))


def _product(*factors: object) -> int:
    return math.prod(_part(factor, 1) for factor in factors)


def _usual_decay(decay: str) -> float:
    return 1e-4 if decay == "independent" else 0.1


def register() -> None:
    for resolver in (_part, _root, _kv_heads, _product, _usual_decay):
        OmegaConf.register_new_resolver(resolver.__name__.lstrip("_"), resolver, replace=True)
