"""Modules that hold weights, each with the role that decides its init, decay and optimizer."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.errors import UsageError, suggest


class Role(Enum):
    HIDDEN = auto()  # a matrix inside a branch
    RESIDUAL = auto()  # a matrix that writes to the residual stream
    HEAD = auto()
    TOKENS = auto()  # the token embedding, which is also the head when they are tied
    POSITIONS = auto()
    SCORES = auto()  # a table of biases for attention scores
    OWN = auto()  # its module sets its value, and it is not decayed: gains and biases
    OWN_DECAYED = auto()


class Linear(nn.Linear):
    """A projection that follows the model's init. `Role.RESIDUAL` marks one that writes to the stream."""

    def __init__(self, fan_in: int, fan_out: int, *, bias: bool = False, role: Role = Role.HIDDEN) -> None:
        super().__init__(fan_in, fan_out, bias=bias)
        self.role = role

    def reset_parameters(self) -> None:
        """The weight is left to the model's init."""
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Stack(nn.Module):
    """Projections of one shape, as (count, fan_out, fan_in). The init and Muon take each matrix by itself."""

    def __init__(self, count: int, fan_in: int, fan_out: int, *, bias: bool = False, role: Role = Role.HIDDEN) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, fan_out, fan_in))
        self.role = role
        self.bias = nn.Parameter(torch.zeros(count, fan_out)) if bias else None


class Table(nn.Embedding):
    def __init__(self, rows: int, width: int, role: Role) -> None:
        super().__init__(rows, width)
        self.role = role

    def reset_parameters(self) -> None:
        """The weight is left to the model's init."""


def with_roles(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, Role]]:
    for owner, module in model.named_modules():
        for leaf, parameter in module.named_parameters(recurse=False):
            role = Role.OWN_DECAYED if parameter.ndim > 1 else Role.OWN
            if isinstance(module, Linear | Stack | Table):
                role = {"weight": module.role, "bias": Role.OWN}.get(leaf, role)
            yield f"{owner}.{leaf}" if owner else leaf, parameter, role


def seed_names(model: nn.Module) -> dict[str, str]:
    """The name that seeds each parameter. That is its own, without the name of any child that a module `wraps`."""
    wrapped = set()
    for owner, module in model.named_modules():
        if (child := getattr(module, "wraps", None)) is not None:
            if child not in (children := dict(module.named_children())):
                raise UsageError(f"{type(module).__name__}.wraps names {child!r}. {suggest(child, children)}")
            wrapped.add(f"{owner}.{child}")
    names: dict[str, str] = {}
    owners: dict[str, str] = {}
    for name, _, _ in with_roles(model):
        parts = name.split(".")
        kept = [part for depth, part in enumerate(parts, 1) if not wrapped or ".".join(parts[:depth]) not in wrapped]
        names[name] = ".".join(kept)
        if (other := owners.setdefault(names[name], name)) != name:
            raise UsageError(f"{other} and {name} would start from the same values. Rename the wrapper's own.")
    return names


def decay_choices(model: nn.Module) -> dict[nn.Parameter, bool]:
    """What modules say of their own parameters, as `weight_decay = {"conv.weight": False}`."""
    choices = {}
    for module in model.modules():
        for name, decays in getattr(module, "weight_decay", {}).items():
            parameters = dict(module.named_parameters())
            if name not in parameters:
                raise UsageError(f"{type(module).__name__}.weight_decay names {name!r}. {suggest(name, parameters)}")
            choices[parameters[name]] = bool(decays)
    return choices


def project(x: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor]:
    """Apply several projections of one input as one matrix product.

    They stay separate parameters, so that the init, Muon and checkpoints see the logical matrices.
    """
    if len(linears) == 1:
        return [linears[0](x)]
    weight = torch.cat([linear.weight for linear in linears])
    bias = None
    if any(linear.bias is not None for linear in linears):
        bias = torch.cat([weight.new_zeros(p.out_features) if p.bias is None else p.bias for p in linears])
    return torch.split(F.linear(x, weight, bias), [linear.out_features for linear in linears], dim=-1)
