"""Modules that hold weights, each with the role that decides its init, decay and optimizer."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Role(Enum):
    HIDDEN = auto()  # a matrix inside a branch
    RESIDUAL = auto()  # a matrix that writes to the residual stream
    HEAD = auto()
    TOKENS = auto()  # the token embedding, which is also the head when they are tied
    POSITIONS = auto()
    SCORES = auto()  # a table of biases for attention scores
    OWN = auto()  # gains, biases and other small parameters: no decay, and their module sets their value


class Linear(nn.Linear):
    def __init__(self, fan_in: int, fan_out: int, *, bias: bool, role: Role = Role.HIDDEN) -> None:
        super().__init__(fan_in, fan_out, bias=bias)
        self.role = role

    def reset_parameters(self) -> None:
        """The weight is left to the model's init."""
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Table(nn.Embedding):
    def __init__(self, rows: int, width: int, role: Role) -> None:
        super().__init__(rows, width)
        self.role = role

    def reset_parameters(self) -> None:
        """The weight is left to the model's init."""


def with_roles(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, Role]]:
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        yield name, parameter, module.role if isinstance(module, Linear | Table) and leaf == "weight" else Role.OWN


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
