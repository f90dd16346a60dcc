"""Attention as two plain batched products: the reference for every other kernel.

Shapes: B batch, T queries, S keys, H query heads, G key-value heads, R = T * H / G rows, K head width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.model.kernels.base import Kernel
from ablate.model.positions import ScoreBias
from ablate.model.stability import softcap


class Dense(Kernel):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None, documents: Tensor | None) -> Tensor:
        return self.attend(q, k, v, self.additive_mask(q, bias, documents))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, added: Tensor) -> Tensor:
        """With any leading dimensions in place of B. `added` broadcasts to (B, H, T, S)."""
        (*B, T, H, K), (S, G) = q.shape, k.shape[-3:-1]
        # A group's query heads are stacked as rows, so that keys and values need no copies.
        q_BGRK = (q * self.scoring.scale).transpose(-3, -2).reshape(*B, G, -1, K)
        scores_BHTS = (q_BGRK @ k.movedim(-3, -1)).view(*B, H, T, S)
        scores_BHTS = scores_BHTS.to(torch.promote_types(scores_BHTS.dtype, torch.float32))
        weights_BHTS = (softcap(scores_BHTS, self.scoring.cap) + added).softmax(-1)
        weights_BGRS = F.dropout(weights_BHTS, self.dropout).type_as(v).view(*B, G, -1, S)
        return (weights_BGRS @ v.transpose(-3, -2)).view(*B, H, T, K).transpose(-3, -2)
