"""Optimizers, with parameters routed by their role."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import nn

from ablate.errors import UsageError
from ablate.model.parameters import Role, decay_choices, with_roles
from ablate.optim.muon import MuonOptimizer
from ablate.optim.scaling import RoleFactors, scale_groups
from ablate.spec import Option

_Beta = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Option, group="optimizer"):
    lr: float = Field(gt=0)
    weight_decay: float = Field(default=0.1, ge=0)
    decay: Literal["coupled", "independent"] = "coupled"
    decay_embeddings: bool = True
    lr_factors: RoleFactors = RoleFactors()

    @abstractmethod
    def build(self, model: nn.Module) -> torch.optim.Optimizer | list[torch.optim.Optimizer]:
        """One, or several that between them hold each parameter once. The schedule scales every group's `lr`."""

    def _built(self, model: nn.Module) -> list[torch.optim.Optimizer]:
        """The optimizers, as a list. If they ignored the learning rate, tuning would compare one run with itself."""
        faster = _as_list(self.model_copy(update={"lr": 2 * self.lr}).build(model))
        optimizers = _as_list(self.build(model))
        if _learning_rates(faster) == _learning_rates(optimizers):
            raise UsageError(f"optimizer={self.kind} ignores optimizer.lr. Give it self.lr, or self.groups(model).")
        for optimizer in optimizers:
            scale_groups(optimizer, model, self.lr_factors, has_independent_decay=self.decay == "independent")
        return optimizers

    def groups(self, model: nn.Module, roles: Collection[Role] = tuple(Role)) -> list[dict[str, Any]]:
        """The parameters with these roles, in a group with weight decay and a group without."""
        # torch multiplies the decay by the rate. Independent decay still follows the schedule.
        decay = self.weight_decay / (self.lr if self.decay == "independent" else 1)
        exempt = {Role.OWN, Role.SCORES} | (set() if self.decay_embeddings else {Role.TOKENS, Role.POSITIONS})
        chosen = decay_choices(model)
        decays = {p: chosen.get(p, role not in exempt) for _, p, role in with_roles(model) if role in roles}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in decays if decays[p]], "weight_decay": decay},
            {"params": [p for p in decays if not decays[p]], "weight_decay": 0.0},
        ]
        return [group | {"lr": self.lr} for group in groups if group["params"]]


def _as_list(built: torch.optim.Optimizer | list[torch.optim.Optimizer]) -> list[torch.optim.Optimizer]:
    return built if isinstance(built, list) else [built]


def _learning_rates(optimizers: list[torch.optim.Optimizer]) -> list[float]:
    return [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]


class AdamW(Optimizer, kind="adamw", static=True):
    """Loshchilov and Hutter 2019; independent decay as in Wortsman et al. 2023."""

    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    eps: float = Field(default=1e-8, gt=0)

    def build(self, model: nn.Module) -> list[torch.optim.Optimizer]:
        return [self.adamw(self.groups(model))]

    def adamw(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, self.lr, self.betas, self.eps, fused=True)


class Muon(AdamW, kind="muon", static=True):
    """Orthogonalised momentum (Jordan et al. 2024), at the size of AdamW's update (Liu et al. 2025)."""

    momentum: _Beta = 0.95

    def build(self, model: nn.Module) -> list[torch.optim.Optimizer]:
        hidden = {Role.HIDDEN, Role.RESIDUAL}
        muon = MuonOptimizer(self.groups(model, hidden), self.lr, self.momentum)
        return [muon, self.adamw(self.groups(model, set(Role) - hidden))]
