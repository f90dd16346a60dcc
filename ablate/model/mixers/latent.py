"""Multi-head latent attention.

Shapes: B batch, T positions, S cached positions, H heads, K head width, V value width, R latent width.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ablate.model.frame import Frame
from ablate.model.layer import Layer
from ablate.model.mixers.attention import Attending, Attention
from ablate.model.norms import RMSNorm
from ablate.model.parameters import Linear, project
from ablate.model.shape import Shape


class Latent(Attention, kind="mla", static=True):
    """Keys and values are projections of one latent per token, which alone is cached. DeepSeek-AI 2024.

    Each key also has `rope_dim` dimensions that all heads share, and only those carry rotary positions.
    """

    widths_in: ClassVar[tuple[str, ...]] = ("kv_rank", "q_rank")
    kv_rank: int = Field(ge=1, le=2**20)
    q_rank: int | None = Field(default=None, ge=1, le=2**20)
    rope_dim: int | None = Field(default=None, ge=2, le=2**16, multiple_of=2)
    value_dim: int | None = Field(default=None, ge=1, le=2**16)

    def shared_width(self, shape: Shape) -> int:
        return self.rope_dim or 2 * max(1, shape.head_width // 4)

    def widths(self, shape: Shape) -> tuple[int, int]:
        return shape.head_width + self.shared_width(shape), self.value_dim or shape.head_width

    def check(self, layer: Layer) -> None:
        if layer.stability.qk_norm:
            raise ValueError(
                "stability=qk_norm needs each head's keys, and attention=mla decodes without forming them. "
                "It normalises its latents instead."
            )
        layer.position.check(layer.shape.model_copy(update={"head_dim": self.shared_width(layer.shape)}))

    def build(self, layer: Layer) -> nn.Module:
        return LatentAttention(self, layer)


class LatentAttention(Attending):
    def __init__(self, spec: Latent, layer: Layer) -> None:
        super().__init__(spec, layer)
        shape = layer.shape
        bias = shape.has_bias("qkv")
        key_width, value_width = spec.widths(shape)
        self.heads = shape.n_heads
        self.parts = [shape.head_width, spec.shared_width(shape)]
        self.q_down = Linear(shape.d_model, spec.q_rank, bias=bias) if spec.q_rank else None
        self.q_norm = RMSNorm().build(spec.q_rank) if spec.q_rank else nn.Identity()
        self.q = Linear(spec.q_rank or shape.d_model, self.heads * key_width)
        self.kv_down = Linear(shape.d_model, spec.kv_rank, bias=bias)
        self.k_shared = Linear(shape.d_model, spec.shared_width(shape), bias=bias)
        self.kv_norm = RMSNorm().build(spec.kv_rank)
        self.k_up = Linear(spec.kv_rank, self.heads * shape.head_width)
        self.v_up = Linear(spec.kv_rank, self.heads * value_width)
        if shape.has_canon("B"):
            self.add_canons(self.inputs())

    def inputs(self) -> list[Linear]:
        return [self.q if self.q_down is None else self.q_down, self.kv_down, self.k_shared]

    def mix(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        q, latent_BTR, k_shared = projected
        if self.q_down is not None:
            q = self.q(self.q_norm(q))
        latent_BTR = self.kv_norm(latent_BTR)
        q_BTHK, q_shared = q.unflatten(-1, (self.heads, -1)).split(self.parts, -1)
        q_shared, k_shared = frame.scheme.rotate(q_shared, k_shared[:, :, None], frame.positions)
        if frame.cache is not None:
            (cached,) = self.remember(frame.cache, torch.cat([latent_BTR[:, :, None], k_shared], -1))
            if frame.cache.position:
                return self._absorbed(q_BTHK, q_shared, cached, frame, frame.cache.position)
        k_BTHK, v_BTHV = (x.unflatten(-1, (self.heads, -1)) for x in project(latent_BTR, [self.k_up, self.v_up]))
        k = torch.cat([k_BTHK, k_shared.expand(-1, -1, self.heads, -1)], -1)
        return self.attend_all(torch.cat([q_BTHK, q_shared], -1), k, v_BTHV, frame)

    def _absorbed(self, q_BTHK: Tensor, q_shared: Tensor, cached: Tensor, frame: Frame, position: int) -> Tensor:
        """The up-projections move to the query and the output, which leaves MQA over the latents."""
        k_up_HKR, v_up_HVR = (up.weight.unflatten(0, (self.heads, -1)) for up in (self.k_up, self.v_up))
        q = torch.cat([torch.einsum("bthk,hkr->bthr", q_BTHK, k_up_HKR), q_shared], -1)
        mixed_BTHR = self.attend_cached(q, cached, cached[..., : self.kv_down.out_features], frame, position)
        return torch.einsum("bthr,hvr->bthv", mixed_BTHR, v_up_HVR)

    def cache_bytes(self, seq_len: int) -> int:
        width = self.kv_down.out_features + self.k_shared.out_features
        return 2 * width * self.kernel.scoring.mask.keys_cached(seq_len)
