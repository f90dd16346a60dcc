"""Mamba-2. In the terms of `scans.py`, its C is the query, its B the key and its x the value.

Shapes: B batch, T positions, H heads, G groups, K state width, V head width.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ablate.model.frame import Frame
from ablate.model.layer import Layer
from ablate.model.mixers.recurrent import Recurrent, RecurrentBranch
from ablate.model.parameters import Linear, Role
from ablate.model.shape import Shape


class Mamba2(Recurrent, kind="mamba2", static=True, replaceable=True):
    """S = exp(-dt A) S + dt B x^T, read as S^T C + D x, then gated and normalised. Dao and Gu 2024."""

    has_rate = False
    bytes_per_value = 62, 36

    expand: int = Field(default=2, ge=1, le=64)
    heads: int | None = Field(default=None, ge=1, le=2**16)
    state_dim: int | None = Field(default=None, ge=1, le=2**16)
    groups: int = Field(default=1, ge=1)
    conv_bias: bool = True

    def state_shape(self, shape: Shape) -> tuple[int, int, int]:
        heads = self.heads or shape.n_heads
        return heads, self.state_dim or shape.head_width, self.expand * shape.d_model // heads

    def check(self, layer: Layer) -> None:
        heads = self.state_shape(layer.shape)[0]
        inner = self.expand * layer.shape.d_model
        if inner % heads:
            raise ValueError(f"mamba2's {heads} heads do not divide its width of {inner}. Set its heads.")
        if heads % self.groups:
            raise ValueError(f"groups={self.groups} does not divide mamba2's {heads} heads.")

    def build(self, layer: Layer) -> nn.Module:
        return _MambaBranch(self, layer)


class _MambaBranch(RecurrentBranch):
    def __init__(self, spec: Mamba2, layer: Layer) -> None:
        super().__init__(spec, layer.shape)
        width = layer.shape.d_model
        inner = self.heads * self.value_dim
        keys = spec.groups * self.key_dim
        self.groups = spec.groups
        self.eps = getattr(layer.norm, "eps", 1e-6)
        # Not under attention's names, which would pair them with matrices that do another job.
        self.z, self.x, self.b, self.c = (Linear(width, size) for size in (inner, inner, keys, keys))
        self.dt = Linear(width, self.heads)
        self.add_convolution_and_decay(spec, inner + 2 * keys)
        self.conv_bias = nn.Parameter(torch.zeros(inner + 2 * keys)) if spec.conv_bias else None
        self.skip = nn.Parameter(torch.ones(self.heads))
        self.gain = nn.Parameter(torch.ones(inner))
        self.out = Linear(inner, width, role=Role.RESIDUAL)

    def projections(self) -> list[Linear]:
        return [self.z, self.x, self.b, self.c, self.dt]

    def finish(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        gate, *xbc, dt_BTH = projected
        convolved = self.convolved(torch.cat(xbc, -1), frame).float()
        if self.conv_bias is not None:
            convolved = convolved + self.conv_bias
        x, b, c = F.silu(convolved).split([part.shape[-1] for part in xbc], -1)
        x_BTHV = self.by_head(x)
        dt_BTH1 = F.softplus(dt_BTH.float() + self.decay_bias)[..., None]
        log_decay_BTH1 = -self.log_decay.float().exp()[:, None] * dt_BTH1
        mixed_BTHV = self.scan(self._for_heads(c), self._for_heads(b), x_BTHV * dt_BTH1, log_decay_BTH1, None, frame)
        gated = torch.addcmul(mixed_BTHV, self.skip[:, None], x_BTHV).flatten(-2) * F.silu(gate)
        by_group = gated.unflatten(-1, (self.groups, -1))
        normed = by_group * ((by_group * by_group).mean(-1, keepdim=True) + self.eps).rsqrt()
        update: Tensor = self.out((normed.flatten(-2) * self.gain).type_as(gate))
        return update

    def _for_heads(self, x: Tensor) -> Tensor:
        x_BTGK: Tensor = x.unflatten(-1, (self.groups, -1))
        return x_BTGK if self.groups == 1 else x_BTGK.repeat_interleave(self.heads // self.groups, dim=2)
