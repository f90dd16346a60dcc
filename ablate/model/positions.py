"""How a model learns where a token is.

Shapes: B batch, T positions, D width, H heads, K head width, F frequencies.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from ablate.errors import UsageError
from ablate.model.parameters import Role, Table
from ablate.model.shape import Shape
from ablate.spec import Option

# (head, query index, key index) to what is added to that score. Pointwise, so a fused kernel can take it.
ScoreBias = Callable[[Tensor, Tensor, Tensor], Tensor]


class Scheme(nn.Module):
    """Three hooks, each doing nothing unless a scheme overrides it."""

    def embed(self, x_BTD: Tensor, positions_T: Tensor) -> Tensor:
        return x_BTD

    def rotate(self, q_BTHK: Tensor, k_BTHK: Tensor, positions_T: Tensor) -> tuple[Tensor, Tensor]:
        return q_BTHK, k_BTHK

    def score_bias(self, n_keys: int, device: torch.device) -> ScoreBias | None:
        return None


class Position(Option, group="position"):
    acts_on: ClassVar[Literal["embedding", "qk", "scores", "nothing"]]
    linear_bias: ClassVar[bool] = False  # a kernel may then take the slopes in place of the function

    def check(self, shape: Shape) -> None:
        """Raise ValueError if the scheme cannot serve this shape."""

    @abstractmethod
    def build(self, shape: Shape, seq_len: int) -> Scheme: ...


class Rope(Position, kind="rope"):
    """Pair i of each query and key turns by position * theta^(-2i/K). Su et al. 2021."""

    acts_on = "qk"
    theta: float = Field(default=1e4, gt=1)
    pairing: Literal["half", "adjacent"] = "half"

    def check(self, shape: Shape) -> None:
        if shape.head_width % 2:
            raise ValueError(
                f"position={self.kind} turns pairs, but a head has {shape.head_width} dimensions. "
                f"Set model.head_dim={shape.head_width + 1}."
            )

    def build(self, shape: Shape, seq_len: int) -> Scheme:
        return _Rotary(self, shape.head_width, shape.head_width // 2)


class _FractionOfRope(Rope):
    fraction: float = Field(default=0.25, gt=0, le=1)

    def pairs(self, shape: Shape) -> int:
        return int(self.fraction * shape.head_width) // 2

    def check(self, shape: Shape) -> None:
        super().check(shape)
        if not self.pairs(shape):
            raise ValueError(
                f"position.fraction={self.fraction} turns none of a head's {shape.head_width} dimensions. "
                f"The least that turns a pair is {2 / shape.head_width:.3g}."
            )


class PartialRope(_FractionOfRope, kind="partial_rope"):
    """The whole range of frequencies, spread over a fraction of the head. GPT-NeoX (Black et al. 2022)."""

    def build(self, shape: Shape, seq_len: int) -> Scheme:
        return _Rotary(self, 2 * self.pairs(shape), self.pairs(shape))


class PRope(_FractionOfRope, kind="p_rope"):
    """The fastest fraction of the whole head's frequencies; the rest stand still. Barbero et al. 2024."""

    def build(self, shape: Shape, seq_len: int) -> Scheme:
        return _Rotary(self, shape.head_width, self.pairs(shape))


class Sinusoidal(Position, kind="sinusoidal"):
    """Adds sin and cos of position * 10000^(-2i/D) to dimensions 2i and 2i+1. Vaswani et al. 2017."""

    acts_on = "embedding"

    def build(self, shape: Shape, seq_len: int) -> Scheme:
        return _Sinusoids()


class Learned(Position, kind="learned"):
    """Adds a trained vector per position. GPT (Radford et al. 2018)."""

    acts_on = "embedding"

    def build(self, shape: Shape, seq_len: int) -> Scheme:
        return _LearnedTable(seq_len, shape.d_model)


class T5Relative(Position, kind="t5_relative"):
    """Adds a trained number per head and bucket of distance, shared by the layers. Raffel et al. 2020."""

    acts_on = "scores"
    buckets: int = Field(default=32, ge=2, le=2**16)
    max_distance: int = 128

    def check(self, shape: Shape) -> None:
        if self.max_distance <= self.buckets // 2:
            raise ValueError(
                f"position.max_distance={self.max_distance} must exceed half of position.buckets, "
                f"which is {self.buckets // 2}."
            )

    def build(self, shape: Shape, seq_len: int) -> Scheme:
        return _RelativeBuckets(self, shape.n_heads)


class Alibi(Position, kind="alibi"):
    """Subtracts slope * distance from the scaled score, with slopes 2^(-8h/H). Press et al. 2021."""

    acts_on, linear_bias = "scores", True

    def build(self, shape: Shape, seq_len: int) -> Scheme:
        return _LinearBias(shape.n_heads)


class NoPosition(Position, kind="none"):
    """Only the causal mask tells positions apart. Haviv et al. 2022."""

    acts_on = "nothing"

    def build(self, shape: Shape, seq_len: int) -> Scheme:
        return Scheme()


def _angles(positions_T: Tensor, theta: float, width: int) -> Tensor:
    """Made anew in fp32 on each call: a buffer would be rounded by `.bfloat16()`."""
    exponents_F = torch.arange(0, width, 2, device=positions_T.device, dtype=torch.float32) / width
    return positions_T.float()[:, None] * torch.pow(theta, -exponents_F)


class _Rotary(Scheme):
    """Pairs up the first `width` dimensions of a head, and turns the fastest `turning` pairs."""

    def __init__(self, spec: Rope, width: int, turning: int) -> None:
        super().__init__()
        self.theta, self.width, self.turning = spec.theta, width, turning
        self.pair_shape, self.pair_dim = ((2, -1), -2) if spec.pairing == "half" else ((-1, 2), -1)

    def rotate(self, q_BTHK: Tensor, k_BTHK: Tensor, positions_T: Tensor) -> tuple[Tensor, Tensor]:
        angles_TF = _angles(positions_T, self.theta, self.width)
        angles_TF = angles_TF * (torch.arange(self.width // 2, device=angles_TF.device) < self.turning)
        # Stacking makes the compiler store the table, and not recompute it for every row and head.
        cos_T1F, sin_T1F = torch.stack([angles_TF.cos(), angles_TF.sin()])[:, :, None]
        return self._turn(q_BTHK, cos_T1F, sin_T1F), self._turn(k_BTHK, cos_T1F, sin_T1F)

    def _turn(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        whole = self.width == x.shape[-1]
        a, b = (x if whole else x[..., : self.width]).unflatten(-1, self.pair_shape).unbind(self.pair_dim)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], self.pair_dim).flatten(-2).type_as(x)
        return turned if whole else torch.cat([turned, x[..., self.width :]], dim=-1)


class _Sinusoids(Scheme):
    def embed(self, x_BTD: Tensor, positions_T: Tensor) -> Tensor:
        angles_TF = _angles(positions_T, 1e4, x_BTD.shape[-1])
        waves_TD = torch.stack([angles_TF.sin(), angles_TF.cos()], dim=-1).flatten(-2)
        return x_BTD + waves_TD[:, : x_BTD.shape[-1]].type_as(x_BTD)


class _LearnedTable(Scheme):
    def __init__(self, seq_len: int, width: int) -> None:
        super().__init__()
        self.table = Table(seq_len, width, Role.POSITIONS)

    def embed(self, x_BTD: Tensor, positions_T: Tensor) -> Tensor:
        if len(positions_T) > self.table.num_embeddings:
            raise UsageError(
                f"position=learned knows {self.table.num_embeddings} positions (train.seq_len), "
                f"and cannot extrapolate to {len(positions_T)}."
            )
        return x_BTD + self.table.forward(positions_T)


class _RelativeBuckets(Scheme):
    def __init__(self, spec: T5Relative, n_heads: int) -> None:
        super().__init__()
        self.buckets, self.max_distance = spec.buckets, spec.max_distance
        self.table = Table(spec.buckets, n_heads, Role.SCORES)

    def score_bias(self, n_keys: int, device: torch.device) -> ScoreBias:
        distance = torch.arange(n_keys, device=device)
        exact = self.buckets // 2
        growth = (distance.clamp(min=exact) / exact).log() / math.log(self.max_distance / exact)
        far = (exact + (growth * (self.buckets - exact)).long()).clamp(max=self.buckets - 1)
        # FlexAttention can index a trained tensor only once, so the buckets are looked up out here.
        by_distance_HT = self.table(torch.where(distance < exact, distance, far)).T.float().contiguous()
        return lambda head, query, key: by_distance_HT[head, (query - key).clamp(0, n_keys - 1)]


class _LinearBias(Scheme):
    def __init__(self, n_heads: int) -> None:
        super().__init__()
        self.base = 2 ** int(math.log2(n_heads))

    def score_bias(self, n_keys: int, device: torch.device) -> ScoreBias:
        base = self.base

        def bias(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            # Heads past a power of two take the slopes halfway between the others', as in the paper's code.
            rank = torch.where(head < base, head + 1.0, head - base + 0.5)
            return torch.exp2(-8.0 * rank / base) * (key - query)

        return bias
