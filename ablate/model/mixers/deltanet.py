"""Mixers that write their state by the delta rule.

Shapes: B batch, T positions, H heads, K key width, V value width.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ablate.model.frame import Frame
from ablate.model.layer import Layer
from ablate.model.mixers.recurrent import Recurrent, RecurrentBranch
from ablate.model.norms import RMSNorm
from ablate.model.parameters import Linear, Role
from ablate.model.shape import Shape


class DeltaNet(Recurrent, kind="gated_deltanet", static=True, replaceable=True):
    """S = a S + b k (v - a S^T k)^T, read as S^T q, with a decay a and a rate b per token. Yang et al. 2024."""

    has_rate = True
    bytes_per_value = 115, 70

    key_heads: int | None = Field(default=None, ge=1, le=2**16)
    value_heads: int | None = Field(default=None, ge=1, le=2**16)
    key_dim: int | None = Field(default=None, ge=1, le=2**16)
    value_dim: int | None = Field(default=None, ge=1, le=2**16)

    def state_shape(self, shape: Shape) -> tuple[int, int, int]:
        return self.value_heads or shape.n_heads, self.key_dim or shape.head_width, self.value_dim or shape.head_width

    def check(self, layer: Layer) -> None:
        if (heads := self.state_shape(layer.shape)[0]) % (self.key_heads or 1):
            raise ValueError(f"key_heads={self.key_heads} does not divide the {heads} value heads.")

    def build(self, layer: Layer) -> nn.Module:
        return _DeltaBranch(self, layer)


class Kda(DeltaNet, kind="kda", static=True, replaceable=True):
    """Gated DeltaNet with a decay for each key channel. That and a sigmoid gate on the output each come from a
    projection of low rank. Kimi Delta Attention (Kimi Team 2025)."""

    decays_by_channel = True
    bytes_per_value = 230, 130


class _DeltaBranch(RecurrentBranch):
    def __init__(self, spec: DeltaNet, layer: Layer) -> None:
        super().__init__(spec, layer.shape)
        width, is_low_rank = layer.shape.d_model, spec.decays_by_channel
        keys = (spec.key_heads or self.heads) * self.key_dim
        values = self.heads * self.value_dim
        self.q, self.k, self.v = (Linear(width, size) for size in (keys, keys, values))
        self.gate = Linear(width, self.value_dim if is_low_rank else values)
        self.rate = Linear(width, self.heads)
        self.decay = Linear(width, self.key_dim if is_low_rank else self.heads)
        self.gate_up = Linear(self.value_dim, values) if is_low_rank else None
        self.decay_up = Linear(self.key_dim, self.heads * self.key_dim) if is_low_rank else nn.Identity()
        self.add_convolution_and_decay(spec, 2 * keys + values)
        self.norm = RMSNorm(eps=getattr(layer.norm, "eps", 1e-6)).build(self.value_dim)
        self.out = Linear(values, width, role=Role.RESIDUAL)

    def projections(self) -> list[Linear]:
        return [self.q, self.k, self.v, self.gate, self.rate, self.decay]

    def finish(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        *qkv, gate, rate_BTH, decay = projected
        convolved = F.silu(self.convolved(torch.cat(qkv, -1), frame)).float()
        q, k, v = convolved.split([x.shape[-1] for x in qkv], -1)
        q_BTHK = self._of_length(self.key_dim**-0.5, q)
        k_BTHK = self._of_length(1.0, k)
        step_size = self.by_head(F.softplus(self.decay_up(decay).float() + self.decay_bias))
        log_decay = -self.log_decay.float().exp()[:, None] * step_size
        mixed_BTHV = self.scan(q_BTHK, k_BTHK, self.by_head(v), log_decay, rate_BTH.float().sigmoid(), frame)
        gate = F.silu(gate) if self.gate_up is None else self.gate_up(gate).sigmoid()
        update: Tensor = self.out(self.norm(mixed_BTHV.type_as(gate)).flatten(-2) * gate)
        return update

    def _of_length(self, length: float, x: Tensor) -> Tensor:
        x_BTHK: Tensor = x.unflatten(-1, (-1, self.key_dim))
        x_BTHK = x_BTHK * (length * ((x_BTHK * x_BTHK).sum(-1, keepdim=True) + 1e-6).rsqrt())
        group = self.heads // x_BTHK.shape[2]
        return x_BTHK if group == 1 else x_BTHK.repeat_interleave(group, dim=2)
