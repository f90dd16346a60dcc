"""What the state-space layers share: a state that does not grow with the context, and a convolution before it.

Shapes: B batch, T positions, H heads, K key width, V value width.
"""

from abc import abstractmethod
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from ablate.model.convolution import convolve, first_taps
from ablate.model.frame import Frame
from ablate.model.layer import Mixer, ProjectingBranch
from ablate.model.mixers.fla import check_fused, fused
from ablate.model.mixers.scans import chunked, step
from ablate.model.shape import Shape

_GPU_CHUNK, _CPU_CHUNK, _CPU_CHUNK_BY_CHANNEL = 64, 32, 16


class Recurrent(Mixer):
    attends = False
    has_rate: ClassVar[bool]  # whether it writes by the delta rule
    decays_by_channel: ClassVar[bool] = False
    bytes_per_value: ClassVar[tuple[int, int]]  # kept for the backward pass, eagerly and compiled

    conv_width: int = Field(default=4, ge=1, le=64)
    scan: Literal["torch", "fla"] = "torch"

    @abstractmethod
    def state_shape(self, shape: Shape) -> tuple[int, int, int]:
        """The state's heads, a key's width and a value's."""

    def is_static(self) -> bool:
        """flash-linear-attention's kernels cannot be traced."""
        return super().is_static() and self.scan == "torch"

    def check_device(self, device: torch.device, precision: str, shape: Shape) -> None:
        if self.scan == "fla":
            _, key, value = self.state_shape(shape)
            check_fused(device, precision, (key, value, key if self.decays_by_channel else 1), self.has_rate)

    def training_bytes(self, shape: Shape, compiled: bool) -> float | None:
        heads, key, value = self.state_shape(shape)
        return self.bytes_per_value[compiled] * heads * (max(key, value) if self.has_rate else value)


class Scan(nn.Module):
    """The recurrence, in fp32."""

    def __init__(self, spec: Recurrent, shape: Shape) -> None:
        super().__init__()
        heads, key, value = spec.state_shape(shape)
        self.is_fused = spec.scan == "fla"
        self.cpu_chunk = _CPU_CHUNK_BY_CHANNEL if spec.decays_by_channel else _CPU_CHUNK
        self.fp32_cache_bytes = 4 * heads * key * value
        # It writes the state and reads it, and the delta rule reads it once more. Chunking does more, uncounted.
        self.flops = (6 if spec.has_rate else 4) * heads * key * value

    def forward(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor | None, frame: Frame) -> Tensor:
        documents, cache = frame.documents, frame.cache
        if self.is_fused and q.is_cuda and cache is None:
            return fused(q, k, v, log_decay, rate, documents, torch.get_autocast_dtype("cuda"))
        with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            if cache is None or self not in cache:
                mixed, state = chunked(q, k, v, log_decay, rate, documents, _GPU_CHUNK if q.is_cuda else self.cpu_chunk)
            else:
                (state,) = cache[self]
                if documents is not None:
                    state = state * (documents[:, -1] == documents[:, -2])[:, None, None, None]
                mixed, state = step(q, k, v, log_decay, rate, state)
        if cache is not None:
            cache[self] = (state,)
        return mixed

    def forward_flops(self, seq_len: int) -> float:
        return self.flops

    def needed_flops(self, q: Tensor, *others: object) -> float:
        return q.shape[0] * q.shape[1] * self.flops

    def cache_bytes(self, seq_len: int) -> int:
        return self.fp32_cache_bytes


class RecurrentBranch(ProjectingBranch):
    caches = True

    def __init__(self, spec: Recurrent, shape: Shape) -> None:
        super().__init__()
        self.heads, self.key_dim, self.value_dim = spec.state_shape(shape)
        self.scan = Scan(spec, shape)

    def add_convolution_and_decay(self, spec: Recurrent, channels: int) -> None:
        """As in Mamba-2: at first a head forgets between 0.001 and 1.6 nats for each token."""
        self.conv = first_taps(channels, spec.conv_width)
        self.log_decay = nn.Parameter(torch.empty(self.heads).uniform_(1, 16).log())
        decays = self.heads * (self.key_dim if spec.decays_by_channel else 1)
        self.decay_bias = nn.Parameter((10 ** torch.empty(decays).uniform_(-3, -1)).expm1().log())

    def convolved(self, x: Tensor, frame: Frame) -> Tensor:
        before = None if frame.cache is None else frame.cache.get(self, (None,))[0]
        convolved, recent = convolve(x, self.conv, before, frame.documents)
        if frame.cache is not None:
            frame.cache[self] = (recent.clone(),)
        return convolved

    def by_head(self, x: Tensor) -> Tensor:
        by_head: Tensor = x.unflatten(-1, (self.heads, -1))
        return by_head

    def cache_bytes(self, seq_len: int) -> int:
        channels, taps = self.conv.shape
        return 2 * channels * (taps - 1)
