"""Each parameter's own learning rate, weight decay and epsilon, for any optimizer."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import nn

from ablate.errors import UsageError
from ablate.model.parameters import Role, with_roles
from ablate.model.parametrization import Rule, rule_for
from ablate.model.transformer import Transformer
from ablate.spec import Spec


class RoleFactors(Spec):
    """`optimizer.lr_factors`: a multiple of the learning rate for each `Role`."""

    hidden: float = Field(default=1.0, gt=0)
    residual: float = Field(default=1.0, gt=0)
    head: float = Field(default=1.0, gt=0)
    tokens: float = Field(default=1.0, gt=0)
    positions: float = Field(default=1.0, gt=0)
    scores: float = Field(default=1.0, gt=0)
    own: float = Field(default=1.0, gt=0)
    own_decayed: float = Field(default=1.0, gt=0)

    def of(self, role: Role) -> float:
        factor: float = getattr(self, role.name.lower())
        return factor

    def check(self, model: nn.Module) -> None:
        present = {role for _, _, role in with_roles(model)}
        if idle := [role.name.lower() for role in Role if role not in present and self.of(role) != 1]:
            names = ", ".join(role.name.lower() for role in Role if role in present)
            raise UsageError(f"optimizer.lr_factors.{idle[0]} would be ignored: this model's roles are {names}.")


class _Factors(NamedTuple):
    lr: float
    weight_decay: float
    eps: float


def scale_groups(
    optimizer: torch.optim.Optimizer, model: nn.Module, by_role: RoleFactors, *, has_independent_decay: bool
) -> None:
    """Split the optimizer's groups wherever their parameters' factors differ.

    An optimizer is taken to move each weight by about the learning rate, as AdamW does, unless it `orthogonalizes`.
    """
    rules: Mapping[str, Rule] = {}
    if isinstance(model, Transformer):
        rules = {name: rule_for(weight, model.architecture.ratios) for name, weight in model.growth().items()}
    if not rules and by_role == RoleFactors():
        return
    factors = {}
    for name, parameter, role in with_roles(model):
        rule = rules.get(name, Rule())
        of_size = rule.muon_lr if getattr(optimizer, "orthogonalizes", False) else rule.adamw_lr
        lr = of_size * by_role.of(role)
        # torch multiplies the decay by the learning rate. Coupled decay is meant to follow a role's factor.
        factors[parameter] = _Factors(lr, 1 / (lr if has_independent_decay else of_size), rule.eps)

    groups = []
    for group in optimizer.param_groups:
        alike = defaultdict(list)
        for index, parameter in enumerate(group["params"]):
            alike[factors[parameter]].append(index)
        groups += [_part_of(group, indices, members) for members, indices in alike.items()]
    optimizer.param_groups[:] = groups


def _part_of(group: dict[str, Any], indices: list[int], factors: _Factors) -> dict[str, Any]:
    part = group | {key: [group[key][index] for index in indices] for key in ("params", "param_names") if key in group}
    for key, factor in factors._asdict().items():
        if isinstance(part.get(key), int | float):
            part[key] *= factor
    return part
