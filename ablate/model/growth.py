"""Which sides of each parameter grow with the model, found by building it larger. No part has to say so itself."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ablate.errors import UsageError
from ablate.model.architecture import Architecture
from ablate.model.parameters import Stack, with_roles
from ablate.model.parametrization import Standard, Weight

Build = Callable[[Architecture, str], nn.Module]
Sides = dict[str, tuple[int, int]]  # each parameter's rows and columns


@functools.lru_cache(maxsize=256)
def weights_of(architecture: Architecture, build: Build) -> dict[str, Weight]:
    """A side that grows with more heads follows the width. One that grows only with wider heads follows those."""
    shape, ratios = architecture.model, architecture.ratios
    model = _without_values(architecture, build, {})
    twice = {"d_model": 2 * shape.d_model, "head_dim": shape.head_width, "ffn_multiple": None}
    narrow = _sides(model)
    # Rounding moves a side by a little, and growing doubles it.
    with_more_heads = _sides(_without_values(architecture, build, twice | {"n_heads": 2 * shape.n_heads}))
    with_wider_heads = _sides(_without_values(architecture, build, twice | {"head_dim": 2 * shape.head_width}))

    def ratio(name: str, side: int) -> float:
        for larger, found in ((with_more_heads, ratios.width), (with_wider_heads, ratios.head)):
            if larger.get(name, narrow[name])[side] > 1.4 * narrow[name][side]:
                return found
        return 1.0

    return {
        name: Weight(
            role=role,
            rows=narrow[name][0],
            columns=narrow[name][1],
            row_ratio=ratio(name, 0),
            column_ratio=ratio(name, 1),
            in_layer=name.startswith("blocks."),
            between_layers=name.startswith("residual.") and narrow[name][1] == 1,
        )
        for name, _, role in with_roles(model)
    }


def _without_values(architecture: Architecture, build: Build, changes: dict[str, Any]) -> nn.Module:
    groups = {name: _widened(part) if changes else part for name, part in architecture.groups().items()}
    groups |= {"model": architecture.model.model_copy(update=changes), "parametrization": Standard()}
    try:
        with torch.device("meta"):
            return build(architecture.model_copy(update=groups), "dense")
    except Exception as error:  # a plug-in raises what it likes
        raise UsageError(
            f"parametrization={architecture.parametrization.kind} builds the model at twice its width, to see "
            f"which weights grow, and that fails: {error}"
        ) from error


def _widened(part: Any) -> Any:
    """A part lists its fields that are widths, and so grow with the model's, as `widths_in`."""
    fields = {name: getattr(part, name) for name in getattr(part, "widths_in", ())}
    inner = {name: _widened(value) for name, value in part if hasattr(value, "widths_in")}
    return part.model_copy(update=inner | {name: 2 * value for name, value in fields.items() if value})


def _sides(model: nn.Module) -> Sides:
    sides = {}
    for owner, module in model.named_modules():
        for leaf, parameter in module.named_parameters(recurse=False):
            sides[f"{owner}.{leaf}" if owner else leaf] = _rows_and_columns(module, leaf, parameter.shape)
    return sides


def _rows_and_columns(module: nn.Module, leaf: str, shape: torch.Size) -> tuple[int, int]:
    """By torch's convention, outputs come first. A module lists the vectors that it sums over as `dot_products`."""
    if leaf in getattr(module, "dot_products", ()):
        return 1, shape.numel()
    if isinstance(module, nn.Embedding):
        return shape[-1], 1
    if isinstance(module, Stack):
        shape = shape[1:]
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)
