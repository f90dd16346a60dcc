"""Optimizers, with parameters routed by their role."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import nn

from ablate.model.parameters import Role, with_roles
from ablate.spec import Option

_Beta = Annotated[float, Field(ge=0, lt=1)]
Routed = Sequence[tuple[nn.Parameter, Role]]


class Optimizer(Option, group="optimizer"):
    lr: float = Field(gt=0)
    weight_decay: float = Field(default=0.1, ge=0)
    decay: Literal["coupled", "independent"] = "coupled"
    decay_embeddings: bool = True

    @abstractmethod
    def build(self, model: nn.Module) -> list[torch.optim.Optimizer]:
        """Optimizers that between them hold each parameter once. The schedule sets every group's `lr`."""

    def groups(self, routed: Routed) -> list[dict[str, object]]:
        """The parameters in a group with weight decay and a group without."""
        # torch multiplies the decay by the rate. Independent decay still follows the schedule.
        decay = self.weight_decay / (self.lr if self.decay == "independent" else 1)
        exempt = {Role.OWN, Role.SCORES} | (set() if self.decay_embeddings else {Role.TOKENS, Role.POSITIONS})
        groups: list[dict[str, object]] = [
            {"params": [p for p, role in routed if role not in exempt], "weight_decay": decay},
            {"params": [p for p, role in routed if role in exempt], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]


class AdamW(Optimizer, kind="adamw"):
    """Loshchilov and Hutter 2019; independent decay as in Wortsman et al. 2023."""

    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    eps: float = Field(default=1e-8, gt=0)

    def build(self, model: nn.Module) -> list[torch.optim.Optimizer]:
        return [self.adamw([(parameter, role) for _, parameter, role in with_roles(model)])]

    def adamw(self, routed: Routed) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.groups(routed), self.lr, self.betas, self.eps, fused=True)


class Muon(AdamW, kind="muon"):
    """Orthogonalised momentum (Jordan et al. 2024), at the size of AdamW's update (Liu et al. 2025)."""

    momentum: _Beta = 0.95

    def build(self, model: nn.Module) -> list[torch.optim.Optimizer]:
        routed = [(parameter, role) for _, parameter, role in with_roles(model)]
        hidden = (Role.HIDDEN, Role.RESIDUAL)
        muon = torch.optim.Muon(
            self.groups([pair for pair in routed if pair[1] in hidden]),
            self.lr,
            momentum=self.momentum,
            adjust_lr_fn="match_rms_adamw",
        )
        return [muon, self.adamw([pair for pair in routed if pair[1] not in hidden])]
