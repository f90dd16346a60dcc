"""Gated DeltaNet: a recurrent mixer whose state does not grow with the context.

Shapes: B batch, T positions, H heads, K key width, V value width, N chunks, C positions in a chunk.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.model.layer import Frame, Layer, Mixer, ProjectingBranch
from ablate.model.norms import RMSNorm
from ablate.model.parameters import Linear, Role

_GPU_CHUNK, _CPU_CHUNK = 64, 32


class DeltaNet(Mixer):
    """S = a S + b k (v - a S^T k)^T, read as S^T q, with a decay a and a rate b per token. Yang et al. 2024.

    It has no positions and no mask, so it takes its place through a pattern and is no option of `attention`.
    """

    kind: ClassVar[str] = "deltanet"
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def build(self, layer: Layer) -> nn.Module:
        return GatedDeltaNet(self, layer)


class GatedDeltaNet(ProjectingBranch):
    caches = True

    def __init__(self, spec: DeltaNet, layer: Layer) -> None:
        super().__init__()
        width, self.heads = layer.shape.d_model, spec.value_heads
        self.key_dim, self.value_dim = spec.key_dim, spec.value_dim
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        self.q, self.k, self.v, self.gate = (Linear(width, size) for size in (keys, keys, values, values))
        self.rate, self.decay = Linear(width, self.heads), Linear(width, self.heads)
        bound = spec.conv_width**-0.5
        self.conv = nn.Parameter(torch.empty(2 * keys + values, spec.conv_width).uniform_(-bound, bound))
        # As in Mamba-2: at first a head forgets between 0.001 and 1.6 nats for each token.
        self.log_decay = nn.Parameter(torch.empty(self.heads).uniform_(1, 16).log())
        self.decay_bias = nn.Parameter((10 ** torch.empty(self.heads).uniform_(-3, -1)).expm1().log())
        self.norm = RMSNorm(eps=getattr(layer.norm, "eps", 1e-6)).build(spec.value_dim)
        self.state_bytes = 4 * values * spec.key_dim  # fp32 at any precision
        self.out = Linear(values, width, role=Role.RESIDUAL)

    def projections(self) -> list[Linear]:
        return [self.q, self.k, self.v, self.gate, self.rate, self.decay]

    def finish(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        *qkv, gate, rate_BTH, decay_BTH = projected
        before, state = (None, None) if frame.cache is None else frame.cache.get(self, (None, None))
        convolved, recent = self._convolve(torch.cat(qkv, -1), before, frame.documents)
        with torch.autocast("cuda" if gate.is_cuda else "cpu", enabled=False):
            q, k, v = F.silu(convolved).float().split([x.shape[-1] for x in qkv], -1)
            q_BTHK, k_BTHK, v_BTHV = (
                self._unit(q) * self.key_dim**-0.5,
                self._unit(k),
                v.unflatten(-1, (self.heads, -1)),
            )
            log_decay_BTH = -self.log_decay.float().exp() * F.softplus(decay_BTH.float() + self.decay_bias)
            inputs = q_BTHK, k_BTHK, v_BTHV, log_decay_BTH, rate_BTH.float().sigmoid()
            if state is None:
                mixed_BTHV, state = chunked(*inputs, frame.documents, _GPU_CHUNK if gate.is_cuda else _CPU_CHUNK)
            else:
                if frame.documents is not None:
                    state = state * (frame.documents[:, -1] == frame.documents[:, -2])[:, None, None, None]
                mixed_BTHV, state = step(*inputs, state)
        if frame.cache is not None:
            frame.cache[self] = recent.clone(), state
        update: Tensor = self.out(self.norm(mixed_BTHV.type_as(gate)).flatten(-2) * F.silu(gate))
        return update

    def _unit(self, x: Tensor) -> Tensor:
        x_BTHK: Tensor = x.unflatten(-1, (-1, self.key_dim))
        x_BTHK = x_BTHK * (x_BTHK.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        group = self.heads // x_BTHK.shape[2]
        return x_BTHK if group == 1 else x_BTHK.repeat_interleave(group, dim=2)

    def _convolve(self, x: Tensor, before: Tensor | None, documents: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each channel over its last few values, and those that the next call needs."""
        length, behind = x.shape[1], self.conv.shape[1] - 1
        x = F.pad(x, (0, 0, behind, 0)) if before is None else torch.cat([before, x], 1)
        taps = [x[:, tap : tap + length] for tap in range(behind + 1)]
        if documents is not None:
            documents = F.pad(documents, (behind, 0))[:, -length - behind :, None]
            taps = [tap * (documents[:, n : n + length] == documents[:, behind:]) for n, tap in enumerate(taps)]
        weighted = [tap * weight for tap, weight in zip(taps, self.conv.T.contiguous().type_as(x), strict=True)]
        return sum(weighted[1:], weighted[0]), x[:, length:]

    def forward_flops(self, seq_len: int) -> float:
        """The recurrence reads the state twice and writes it once. Chunking does more, and that is not counted."""
        return super().forward_flops(seq_len) + 6 * self.heads * self.key_dim * self.value_dim

    def cache_bytes(self, seq_len: int) -> int:
        channels, taps = self.conv.shape
        return 2 * channels * (taps - 1) + self.state_bytes


def step(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state_BHKV: Tensor) -> tuple[Tensor, Tensor]:
    """The recurrence, for one position."""
    q_BH1K, k_BH1K, v_BH1V, log_decay, rate = (
        x.transpose(1, 2) for x in (q, k, v, log_decay[..., None], rate[..., None])
    )
    state_BHKV = state_BHKV * log_decay.exp()
    state_BHKV = state_BHKV + k_BH1K.mT @ (rate * (v_BH1V - k_BH1K @ state_BHKV))
    return (q_BH1K @ state_BHKV).transpose(1, 2), state_BHKV


def chunked(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, documents: Tensor | None, size: int
) -> tuple[Tensor, Tensor]:
    """The recurrence from an empty state, as matrix products within each chunk and a loop over the chunks."""
    length = q.shape[1]

    def chunks(x: Tensor) -> Tensor:
        """To (N, B, H, C, width). The padding neither decays nor writes."""
        cut: Tensor = F.pad(x, (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size))
        return cut.permute(1, 0, 3, 2, 4).contiguous()

    q, k, v, rate, log_decay = map(chunks, (q, k, v, rate[..., None], log_decay[..., None]))
    reaches = torch.ones(size, size, dtype=torch.bool, device=q.device).tril()
    from_start = log_decay.cumsum(-2).exp()  # how much of the state before the chunk is left at each position
    if documents is not None:
        started = chunks(documents.diff(prepend=documents[:, :1])[..., None, None]).cumsum(-2)
        reaches, from_start = reaches & (started == started.mT), from_start * (started == 0)
    # Summed for each pair, since a difference of two long sums would lose the digits that matter.
    between = log_decay.expand(-1, -1, -1, -1, size).tril(-1).cumsum(-2).exp() * reaches
    # What a position writes depends on what the earlier ones wrote, which makes a triangular system.
    coupling, identity = ((rate * k) @ k.mT * between).tril(-1), torch.eye(size, device=q.device)
    solved = torch.linalg.solve_triangular(coupling, identity.expand_as(coupling), upper=False, unitriangular=True)
    alone, erasing = solved @ (rate * v), solved @ (rate * from_start * k)
    parts = alone, erasing, q * from_start, q @ k.mT * between, k.mT * between[..., -1:, :], from_start[..., -1:, :]
    state, outputs = q.new_zeros(*q.shape[1:3], k.shape[-1], v.shape[-1]), []
    for own, erases, reads, within, writes, left in zip(*parts, strict=True):
        written = own - erases @ state
        outputs.append(reads @ state + within @ written)
        state = left * state + writes @ written
    return torch.cat(outputs, 2).transpose(1, 2)[:, :length], state
