"""Giving an arm the baseline's parameters or FLOPs, without undoing the change that it tests."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import suppress

from ablate.errors import UsageError
from ablate.model.architecture import Architecture
from ablate.model.cost import cost

TOLERANCE = 0.005
_MEASURES = {"params": "params_non_embedding", "flops": "flops_per_token"}
_MOST_FFN_CHANGE = 2  # beyond this factor the FFN is itself the change under test

Changes = dict[str, int | float]


def match(arm: Architecture, baseline: Architecture, what: str) -> tuple[list[str], float]:
    """The overrides that match the arm, and the relative difference that remains."""
    target = getattr(cost(baseline), _MEASURES[what])

    def remainder(changes: Changes) -> float:
        shape = arm.model.model_copy(update=changes)
        return float(getattr(cost(arm.model_copy(update={"model": shape})), _MEASURES[what]) / target - 1)

    if abs(remainder({})) <= TOLERANCE:
        return [], remainder({})
    ours, theirs = arm.model, baseline.model
    wider, deeper = ours.d_model - theirs.d_model, ours.n_layers - theirs.n_layers
    other_ratio = ours.ffn_ratio != theirs.ffn_ratio
    gap = f"it differs from the baseline by {remainder({}):+.1%} in {what}"
    if (wider or deeper) and (wider * deeper >= 0 or other_ratio):
        raise UsageError(f"{gap} because its size differs, which matching would undo. Use match: none.")
    for changes in _by_model_width(arm, remainder) if other_ratio else _by_ffn_width(arm, remainder):
        if abs(remainder(changes)) <= TOLERANCE:
            return [f"model.{key}={value}" for key, value in changes.items()], remainder(changes)
    knob = "model width" if other_ratio else f"FFN width within a factor of {_MOST_FFN_CHANGE} of its own"
    raise UsageError(f"{gap}, and no {knob} brings that within {TOLERANCE:.1%}. Use match: none.")


def _around_zero(candidates: range, remainder: Callable[[int], float]) -> list[int]:
    """The two candidates between which a rising remainder changes sign, the nearer first."""
    index = bisect.bisect_left(candidates, 0.0, key=remainder)
    return sorted(candidates[max(0, index - 1) : index + 1], key=lambda value: abs(remainder(value)))


def _by_ffn_width(arm: Architecture, remainder: Callable[[Changes], float]) -> Iterator[Changes]:
    shape, gated = arm.model, arm.activation.gated

    def changes(width: int) -> Changes:
        return {"ffn_ratio": float(f"{width / shape.d_model * (1.5 if gated else 1):.5g}")}

    now = shape.ffn_width(gated)
    widths = range(max(1, now // _MOST_FFN_CHANGE), now * _MOST_FFN_CHANGE + 1)
    return map(changes, _around_zero(widths, lambda width: remainder(changes(width))))


def _by_model_width(arm: Architecture, remainder: Callable[[Changes], float]) -> Iterator[Changes]:
    """Widths that the heads divide are too far apart, so the head dimension is set too, as near as it can be."""
    shape, heads = arm.model, arm.model.n_heads
    head_dims = [shape.head_dim] if shape.head_dim else []
    if not head_dims:
        rough = _around_zero(range(heads, 16 * shape.d_model, heads), lambda width: remainder({"d_model": width}))
        natural = rough[0] / heads
        head_dims = sorted(range(2, int(2 * natural) + 3, 2), key=lambda dim: abs(dim - natural))[:8]
    for head_dim in head_dims:
        with suppress(ValueError):  # too small for a fraction of RoPE
            arm.position.check(shape.model_copy(update={"head_dim": head_dim}))

            def changes(width: int, head_dim: int = head_dim) -> Changes:
                return {"d_model": width, "head_dim": head_dim}

            for multiple in (8, 1):
                widths = range(8, 16 * shape.d_model, multiple)
                yield from map(changes, _around_zero(widths, lambda width: remainder(changes(width))))
