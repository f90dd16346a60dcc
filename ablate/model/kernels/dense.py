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
        B, T, H, K = q.shape
        G = k.shape[2]
        # A group's query heads are stacked as rows, so that keys and values need no copies.
        q_BGRK = (q * self.scoring.scale).transpose(1, 2).reshape(B, G, -1, K)
        scores_BHTS = (q_BGRK @ k.permute(0, 2, 3, 1)).view(B, H, T, T)
        scores_BHTS = scores_BHTS.to(torch.promote_types(scores_BHTS.dtype, torch.float32))
        scores_BHTS = softcap(scores_BHTS, self.scoring.cap) + self.additive_mask(q, bias, documents)
        weights_BHTS = F.dropout(scores_BHTS.softmax(-1), self.dropout).type_as(v)
        return (weights_BHTS.view(B, G, -1, T) @ v.transpose(1, 2)).view(B, H, T, K).transpose(1, 2)
