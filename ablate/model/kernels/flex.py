"""FlexAttention: any mask, cap and bias in one fused GPU kernel.

Shapes: B batch, T positions, N blocks of positions.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from ablate.model.kernels.base import Hardware, Kernel, Scoring, equally_wide
from ablate.model.kernels.compiler import many_recompiles
from ablate.model.kernels.flex_tiles import tiles_for
from ablate.model.positions import ScoreBias
from ablate.model.stability import softcap

# torch has another kernel for under 128 queries, with other tiles. It does not compile for grouped heads under a mask.
_ONE_KERNEL = {"FORCE_USE_FLEX_ATTENTION": True}


class Flex(Kernel):
    block_mask: BlockMask | None = None  # of the layer's mask, for every batch
    _shared_memory: int | None = None  # the bytes that one of the card's thread blocks can have

    @classmethod
    def obstacle(cls, scoring: Scoring, hardware: Hardware) -> str | None:
        if not hardware.cuda:
            return "has no backward pass on a CPU"
        if hardware.cannot_compile:
            return f"has to be compiled, and {hardware.cannot_compile}"
        if scoring.dropout:
            return "has no attention dropout"
        return "needs a head dimension of at least 16" if scoring.head_dim < 16 else None

    def prepare(self, seq_len: int, device: torch.device) -> None:
        allows = self.scoring.mask.allows
        # Uncompiled, it holds a flag for every score while it works.
        create: Any = torch.compile(create_block_mask) if seq_len > 8192 else create_block_mask
        with many_recompiles():
            self.block_mask = mask = create(
                lambda batch, head, query, key: allows(query, key), None, None, seq_len, seq_len, device=device
            )
        if self.scoring.documents:
            partial_11NN = _as_flags(mask.kv_num_blocks, mask.kv_indices)
            self._visited_211NN = torch.stack([partial_11NN, _as_flags(mask.full_kv_num_blocks, mask.full_kv_indices)])
        if device.type == "cuda":
            card: Any = torch.cuda.get_device_properties(device)
            self._shared_memory = card.shared_memory_per_block_optin

    def within_documents(self, documents_BT: Tensor) -> BlockMask:
        """The layer's mask, without the blocks whose keys all lie in earlier documents than their queries."""
        assert self.block_mask is not None
        size = self.block_mask.BLOCK_SIZE[0]
        length = documents_BT.shape[1]
        starts_N = torch.arange(0, length, size, device=documents_BT.device)
        first_BN = documents_BT[:, starts_N]
        last_BN = documents_BT[:, (starts_N + size - 1).clamp(max=length - 1)]
        meet_B1NN = first_BN[:, None, :, None] <= last_BN[:, None, None, :]
        visited_2B1NN = (self._visited_211NN & meet_B1NN).int()
        counts, indices = _as_lists(visited_2B1NN)
        # The backward pass goes by key block.
        query_counts, query_indices = _as_lists(visited_2B1NN.mT.contiguous())
        return BlockMask(
            seq_lengths=(length, length),
            kv_num_blocks=counts[0],
            kv_indices=indices[0],
            full_kv_num_blocks=counts[1],
            full_kv_indices=indices[1],
            q_num_blocks=query_counts[0],
            q_indices=query_indices[0],
            full_q_num_blocks=query_counts[1],
            full_q_indices=query_indices[1],
            BLOCK_SIZE=self.block_mask.BLOCK_SIZE,
            mask_mod=self.block_mask.mask_mod,
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None, documents: Tensor | None) -> Tensor:
        ready = self.block_mask
        if ready is None or ready.seq_lengths[0] != q.shape[1] or ready.kv_indices.device != q.device:
            self.prepare(q.shape[1], q.device)
        cap = self.scoring.cap
        width = v.shape[-1]
        (q, k, v) = equally_wide(q, k, v)

        def modify(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            score = softcap(score, cap)
            if bias is not None:
                score = score + bias(head, query, key)
            if documents is not None:  # in the blocks that are left
                score = torch.where(documents[batch, query] == documents[batch, key], score, -torch.inf)
            return score

        attend: Any = flex_attention if torch.compiler.is_compiling() else _fused
        returned = attend(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            score_mod=modify,
            block_mask=self.block_mask if documents is None else self.within_documents(documents),
            scale=self.scoring.scale,
            enable_gqa=q.shape[2] != k.shape[2],
            kernel_options=_ONE_KERNEL | tiles_for(self.scoring, v.element_size(), self._shared_memory),
            return_aux=None if self.sinks is None else AuxRequest(lse=True),
        )
        out: Tensor = returned if self.sinks is None else returned[0]
        if self.sinks is not None:  # the share of the weight that the sink leaves
            out = (out * (returned[1].lse - self.sinks[:, None]).sigmoid()[..., None]).type_as(v)
        return out.transpose(1, 2)[..., :width]


def _as_flags(counts: Tensor, indices: Tensor) -> Tensor:
    """For each block of queries, whether each block of keys is on its list."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    return torch.zeros_like(is_listed).scatter(-1, indices.long(), is_listed)


def _as_lists(flags: Tensor) -> tuple[Tensor, Tensor]:
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()


def _fused(*arguments: Any, **keywords: Any) -> Any:
    """Also where the model around it is forced to run eagerly, as it is for the probes."""
    with many_recompiles(), torch.compiler.set_stance("default"):
        return _compiled()(*arguments, **keywords)


@functools.cache
def _compiled() -> Callable[..., Any]:
    """Uncompiled, FlexAttention builds the whole score matrix."""
    return torch.compile(flex_attention, fullgraph=True, dynamic=False)
