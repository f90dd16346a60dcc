"""Tricks against divergence. Any of them combine."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from ablate.spec import Spec


class ZLoss(Spec):
    """Trains on weight * logsumexp(logits)^2 too. No reported loss includes it. Chowdhery et al. 2022."""

    weight: float = Field(default=1e-4, gt=0)


class QKNorm(Spec):
    """The model's norm on queries and keys, before RoPE. Dehghani et al. 2023.

    `head` has one gain for all heads, `each_head` a gain for each, and `whole` normalises the heads together.
    """

    scope: Literal["head", "each_head", "whole"] = "head"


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
