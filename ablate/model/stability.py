"""Tricks against divergence. Any of them combine."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from ablate.model.norms import Norm
from ablate.spec import Spec


class ZLoss(Spec):
    """Trains on weight * logsumexp(logits)^2 too. No reported loss includes it. Chowdhery et al. 2022."""

    weight: float = Field(default=1e-4, gt=0)


class QKNorm(Spec):
    """The model's norm on queries and keys, before RoPE. Dehghani et al. 2023.

    `head` has one gain for all heads, `each_head` a gain for each, and `whole` normalises the heads together.
    """

    scope: Literal["head", "each_head", "whole"] = "head"

    def span(self, heads: int, head_width: int) -> int:
        """How many features are normalised together."""
        return heads * head_width if self.scope == "whole" else head_width

    def build(self, norm: Norm, heads: int, head_width: int) -> nn.Module:
        """A module that takes and gives all the heads side by side, in the last dimension."""
        if self.scope == "each_head":
            return _NormPerHead([norm.build(head_width) for _ in range(heads)])
        span = self.span(heads, head_width)
        return _SpanNorm(norm.build(span), span)


class Softcap(Spec):
    """cap * tanh(x / cap). Gemma 2 (Gemma Team 2024)."""

    cap: float = Field(gt=0)


class Stability(Spec):
    z_loss: ZLoss | None = None
    qk_norm: QKNorm | None = None
    attn_softcap: Softcap | None = None
    logit_softcap: Softcap | None = None


def softcap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


class _SpanNorm(nn.Module):
    """One norm, applied to each stretch of `span` features."""

    def __init__(self, norm: nn.Module, span: int) -> None:
        super().__init__()
        self.norm = norm
        self.span = span

    def forward(self, x: Tensor) -> Tensor:
        normed: Tensor = self.norm(x.unflatten(-1, (-1, self.span)))
        return normed.flatten(-2)


class _NormPerHead(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        heads = x.chunk(len(self), -1)
        return torch.cat([norm(head) for norm, head in zip(self, heads, strict=True)], -1)
