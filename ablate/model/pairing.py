"""How much of an arm starts from the same weights as its baseline."""

import functools

import torch

from ablate.model.architecture import Architecture
from ablate.model.parameters import Role, seed_names, with_roles
from ablate.model.transformer import Transformer


def paired_share(arm: Architecture, baseline: Architecture) -> float:
    """The share of the arm's drawn weights that come from the same random numbers as the baseline's."""
    ours, theirs = _drawn(arm), _drawn(baseline)
    by_position = arm.init.by_position, baseline.init.by_position
    paired = 0
    for name, (shape, stream) in ours.items():
        their_shape, their_stream = theirs.get(name, ((), None))
        if stream == their_stream and all(by_position):
            paired += torch.Size(map(min, shape, their_shape)).numel()
        elif stream == their_stream and shape == their_shape and not any(by_position):
            paired += shape.numel()
    return paired / sum(shape.numel() for shape, _ in ours.values())


@functools.lru_cache(maxsize=64)
def _drawn(architecture: Architecture) -> dict[str, tuple[torch.Size, str]]:
    """By seed name, each matrix's shape and the kind of numbers that fill it. Gains and biases are not drawn."""
    with torch.device("meta"):
        model = Transformer(architecture, "dense")
    names, found = seed_names(model), {}
    for name, parameter, role in with_roles(model):
        if role is not Role.OWN and not (role is Role.RESIDUAL and architecture.init.zero_outputs):
            is_matrix = role in (Role.HIDDEN, Role.RESIDUAL, Role.HEAD)
            found[names[name]] = parameter.shape, "uniform" if is_matrix and architecture.init.is_uniform else "normal"
    return found
