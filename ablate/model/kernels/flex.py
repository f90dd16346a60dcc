"""FlexAttention: any mask, cap and bias in one fused GPU kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from ablate.model.kernels.base import Hardware, Kernel, Scoring, equally_wide
from ablate.model.positions import ScoreBias
from ablate.model.stability import softcap


class Flex(Kernel):
    block_mask: BlockMask | None = None

    @classmethod
    def obstacle(cls, scoring: Scoring, hardware: Hardware) -> str | None:
        if not hardware.cuda:
            return "has no backward pass on a CPU"
        if scoring.dropout:
            return "has no attention dropout"
        return "needs a head dimension of at least 16" if scoring.head_dim < 16 else None

    def prepare(self, seq_len: int, device: torch.device) -> None:
        allows = self.scoring.mask.allows
        # Uncompiled, it holds a flag for every score while it works.
        create: Any = torch.compile(create_block_mask) if seq_len > 8192 else create_block_mask
        self.block_mask = create(
            lambda batch, head, query, key: allows(query, key), None, None, seq_len, seq_len, device=device
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None, documents: Tensor | None) -> Tensor:
        ready = self.block_mask
        if ready is None or ready.seq_lengths[0] != q.shape[1] or ready.kv_indices.device != q.device:
            self.prepare(q.shape[1], q.device)
        cap, width, (q, k, v) = self.scoring.cap, v.shape[-1], equally_wide(q, k, v)

        def modify(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            score = softcap(score, cap)
            if bias is not None:
                score = score + bias(head, query, key)
            if documents is not None:  # here and not in the block mask, which then serves every batch
                score = torch.where(documents[batch, query] == documents[batch, key], score, -torch.inf)
            return score

        attend: Any = flex_attention if torch.compiler.is_compiling() else _compiled()
        returned = attend(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            score_mod=modify,
            block_mask=self.block_mask,
            scale=self.scoring.scale,
            enable_gqa=q.shape[2] != k.shape[2],
            return_aux=None if self.sinks is None else AuxRequest(lse=True),
        )
        out: Tensor = returned if self.sinks is None else returned[0]
        if self.sinks is not None:  # the share of the weight that the sink leaves
            out = (out * (returned[1].lse - self.sinks[:, None]).sigmoid()[..., None]).type_as(v)
        return out.transpose(1, 2)[..., :width]


@functools.cache
def _compiled() -> Callable[..., Any]:
    """Uncompiled, FlexAttention builds the whole score matrix."""
    return torch.compile(flex_attention, fullgraph=True, dynamic=False)
