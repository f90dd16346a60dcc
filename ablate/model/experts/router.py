"""Choosing each token's experts, and keeping their loads even.

Shapes: N tokens, D width, E experts, K experts of each token, G groups.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.model.parameters import Linear

if TYPE_CHECKING:
    from ablate.model.experts.mixture import Mixture

_IDLE = 0.1  # of the mean load


class Router(nn.Module):
    choice_bias: Tensor | None

    def __init__(self, spec: "Mixture", width: int, bias: bool) -> None:
        super().__init__()
        self.experts = spec.experts
        self.active = spec.active
        self.is_sigmoid = spec.scoring == "sigmoid"
        self.groups, self.active_groups = spec.groups, spec.active_groups
        self.renormalizes, self.scale = spec.renormalizes, spec.scale
        self.balance, self.z_loss, self.bias_rate = spec.balance, spec.z_loss, spec.bias_rate
        self.project = Linear(width, spec.experts, bias=bias)
        self.register_buffer("choice_bias", torch.zeros(spec.experts) if spec.bias_rate else None)

    def forward(self, x_ND: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's experts and their weights, and how many tokens each expert has."""
        precise = torch.promote_types(x_ND.dtype, torch.float32)
        with torch.autocast("cuda" if x_ND.is_cuda else "cpu", enabled=False):  # rounding would decide close choices
            bias_E = None if self.project.bias is None else self.project.bias.to(precise)
            logits_NE = F.linear(x_ND.to(precise), self.project.weight.to(precise), bias_E)
        scores_NE = logits_NE.sigmoid() if self.is_sigmoid else logits_NE.softmax(-1)
        chosen_NK = self._choose(scores_NE.detach())
        weights_NK = scores_NE.gather(1, chosen_NK)
        if self.renormalizes:
            weights_NK = _as_shares(weights_NK)
        choices = chosen_NK.flatten()
        counts_E = choices.new_zeros(self.experts).scatter_add(0, choices, torch.ones_like(choices))
        if self.training:
            shares_NE = _as_shares(scores_NE) if self.is_sigmoid else scores_NE
            entropy = -(shares_NE * (shares_NE + 1e-30).log()).sum().detach()
            log_z_squared = logits_NE.logsumexp(-1).square().sum()
            self.batch_sums = torch.cat([counts_E, shares_NE.sum(0), torch.stack([log_z_squared, entropy])])
        return chosen_NK, self.scale * weights_NK, counts_E

    def _choose(self, scores_NE: Tensor) -> Tensor:
        if self.choice_bias is not None:
            scores_NE = scores_NE + self.choice_bias
        if self.active_groups is not None:  # a group is as good as its two best experts together
            by_group = scores_NE.unflatten(1, (self.groups, -1))
            merit_NG = by_group.topk(2).values.sum(-1)
            offsets_NG = torch.full_like(merit_NG, -torch.inf).scatter(1, merit_NG.topk(self.active_groups).indices, 0)
            scores_NE = (by_group + offsets_NG[..., None]).flatten(1)
        return scores_NE.topk(self.active).indices

    def summarize_batch(self, sums: Tensor) -> None:
        """The balance loss is experts * sum(share of the choices * mean score), which is 1 for even loads."""
        counts_E, scores_E, (log_z_squared, entropy) = sums.split([self.experts, self.experts, 2])
        counts_E = counts_E.detach()
        tokens = counts_E.sum() / self.active
        loads_E = counts_E / counts_E.mean()
        if self.balance or self.z_loss:
            self.aux_loss = (self.balance * (loads_E * scores_E).sum() + self.z_loss * log_z_squared) / tokens
        self.metrics = {
            "max_expert_load": loads_E.max(),
            "idle_experts": (loads_E < _IDLE).float().mean(),
            "router_entropy": entropy / tokens,
        }

    def after_step(self, sums: Tensor) -> None:
        if self.choice_bias is not None:
            counts_E = sums[: self.experts]
            self.choice_bias += self.bias_rate * (counts_E.mean() - counts_E).sign()


def _as_shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
