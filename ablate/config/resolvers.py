"""Interpolations by which a default in `conf/` follows the size."""

import math

from omegaconf import DictConfig, OmegaConf

from ablate.terminal import warn_once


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


def _window_if_used(layers: object, window: int) -> int | None:
    return None if set(str(layers).upper()) == {"G"} else window


def _if_local_and_global(pattern: DictConfig, value: float) -> float | None:
    mixed = pattern.kind in ("alternating", "local_global") or {"G"} < set(str(pattern.get("layers"))) - {*"glc"}
    return value if mixed else None


def _ratio_within(ratio: int, n_layers: object) -> int:
    """A preset's ratio of local layers, shortened so that the depth reaches a global one."""
    fitting = max(1, min(ratio, _part(n_layers, 1) - 1))
    if fitting < ratio:
        warn_once([f"The preset's {ratio}:1 pattern does not fit in {n_layers} layers, so it is {fitting}:1."])
    return fitting


def register() -> None:
    for resolver in (
        _part,
        _root,
        _kv_heads,
        _product,
        _usual_decay,
        _window_if_used,
        _if_local_and_global,
        _ratio_within,
    ):
        OmegaConf.register_new_resolver(resolver.__name__.lstrip("_"), resolver, replace=True)
