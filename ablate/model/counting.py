"""What a module says of its own cost. One that says nothing costs what its children do."""

from torch import nn

from ablate.model.parameters import Linear


def flops_of(module: nn.Module, seq_len: int) -> float:
    """The FLOPs of the matrix products in a forward pass, per token."""
    if hasattr(module, "forward_flops"):
        return float(module.forward_flops(seq_len))  # type: ignore[operator]
    return flops_of_children(module, seq_len)


def flops_of_children(module: nn.Module, seq_len: int) -> float:
    if isinstance(module, Linear):
        return 2 * module.weight.numel()
    return sum(flops_of(child, seq_len) for child in module.children())


def own_cache_bytes(module: nn.Module, seq_len: int) -> int:
    """What a 16-bit model keeps under this module's name, to decode one sequence of this length."""
    return int(getattr(module, "cache_bytes", lambda seq_len: 0)(seq_len))


def idle_parameters(model: nn.Module) -> int:
    """The parameters that a token does not pass through, such as the experts that it is not routed to."""
    return sum(getattr(module, "idle_parameters", 0) for module in model.modules())
