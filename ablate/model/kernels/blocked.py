"""Attention for long contexts on a CPU, which never holds all the scores at once.

Shapes: B batch, N blocks, T queries in a block, S keys that a block can see, H heads, K head width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ablate.model.kernels.base import Hardware, Scoring
from ablate.model.kernels.dense import Dense
from ablate.model.kernels.sdpa import Sdpa
from ablate.model.masks import Chunk, Window
from ablate.model.positions import ScoreBias

_LEAST_BLOCK = 16
_WIDEST_BAND = 512
_QUERIES_AT_ONCE = 256


class Blocked(Dense):
    def __init__(self, scoring: Scoring) -> None:
        super().__init__(scoring)
        self.fused = Sdpa(scoring) if scoring.plain and not scoring.dropout else None

    @classmethod
    def obstacle(cls, scoring: Scoring, hardware: Hardware) -> str | None:
        return "is for a CPU" if hardware.cuda else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None, documents: Tensor | None) -> Tensor:
        mask = self.scoring.mask
        if self.fused is not None:
            return self.fused.forward(q, k, v, bias, documents)
        if isinstance(mask, Window | Chunk) and mask.size <= _WIDEST_BAND:
            return self._banded(q, k, v, bias, documents, mask)

        def rows(start: int, stop: int) -> Tensor:
            first = max(0, start + 1 - mask.keys_cached(stop))
            query = torch.arange(start, stop, device=q.device)
            key = torch.arange(first, stop, device=q.device)
            offsets = self.score_offsets(query[:, None], key, q.shape[2], bias, documents)
            return self.attend(q[:, start:stop], k[:, first:stop], v[:, first:stop], offsets)

        # Each stretch's scores are computed again in the backward pass, so that memory stays linear.
        spans = [(start, min(start + _QUERIES_AT_ONCE, q.shape[1])) for start in range(0, q.shape[1], _QUERIES_AT_ONCE)]
        return torch.cat([checkpoint(rows, *span, use_reentrant=False) for span in spans], dim=1)

    def _banded(
        self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None, documents: Tensor | None, mask: Window | Chunk
    ) -> Tensor:
        """All blocks in one product: a chunk sees its own keys, and a window also the block's before it."""
        length, behind = q.shape[1], isinstance(mask, Window)
        size = max(mask.size, _LEAST_BLOCK) if behind else mask.size

        def blocks(x: Tensor, with_previous: bool) -> Tensor:
            padding = size if with_previous else 0, -length % size
            x_BNTHK = F.pad(x, (0, 0, 0, 0, *padding)).unflatten(1, (-1, size))
            return torch.cat([x_BNTHK[:, :-1], x_BNTHK[:, 1:]], dim=2) if with_previous else x_BNTHK

        starts_N11 = torch.arange(0, length, size, device=q.device)[:, None, None]
        # Queries in the padding repeat the last one, so that no row is empty. Keys in it lie in the future.
        query_NT1 = (starts_N11 + torch.arange(size, device=q.device)[:, None]).clamp(max=length - 1)
        key_N1S = starts_N11 + torch.arange(-size if behind else 0, size, device=q.device)
        offsets = self.score_offsets(query_NT1, torch.where(key_N1S < 0, length, key_N1S), q.shape[2], bias, documents)
        return self.attend(blocks(q, False), blocks(k, behind), blocks(v, behind), offsets).flatten(1, 2)[:, :length]
