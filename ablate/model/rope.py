"""Rotary positions, and the ways to stretch them over a longer context.

Shapes: B batch, T positions, H heads, K head width, F frequencies.
"""

import math
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from ablate.model.positions import Position, Scheme, frequencies
from ablate.model.shape import Shape

Scaling = Literal["none", "linear", "ntk", "yarn", "llama3"]
# A pair that turns fewer times than the first in the original context is slowed, and past the second it is kept.
_TURNS = {"yarn": (1.0, 32.0), "llama3": (1.0, 4.0)}


class Rope(Position, kind="rope", static=True):
    """Pair i of each query and key turns by position * theta^(-2i/K). Su et al. 2021.

    `scaling` slows the pairs by up to `factor`: all alike (linear; Chen et al. 2023), through a larger theta
    (ntk), or only the slow ones (yarn, Peng et al. 2023; llama3, Grattafiori et al. 2024).
    """

    relative = True

    theta: float = Field(default=1e4, gt=1)
    pairing: Literal["half", "adjacent"] = "half"
    local_theta: float | None = Field(default=None, gt=1)
    scaling: Scaling = "none"
    factor: float = Field(default=1.0, ge=1)
    original_context: int | None = Field(default=None, ge=1)
    slow_turns: float | None = Field(default=None, gt=0)
    fast_turns: float | None = Field(default=None, gt=0)
    magnitude: float | None = Field(default=None, gt=0)
    whole_pairs: bool = True

    @model_validator(mode="after")
    def _scaling_uses_its_fields(self) -> Self:
        if (self.scaling == "none") != (self.factor == 1):
            raise ValueError("position.scaling and a position.factor above 1 have an effect only together.")
        unused = [] if self.scaling in _TURNS else ["original_context", "slow_turns", "fast_turns"]
        if self.scaling != "yarn":
            unused += ["magnitude", "whole_pairs"]
        for field in unused:
            if getattr(self, field) != Rope.model_fields[field].default:
                raise ValueError(f"position.{field} has no effect with position.scaling={self.scaling}.")
        if self.scaling in _TURNS:
            slow, fast = self.turns
            if slow >= fast:
                raise ValueError(f"position.slow_turns={slow:g} should be below fast_turns={fast:g}.")
        return self

    @property
    def turns(self) -> tuple[float, float]:
        slow, fast = _TURNS[self.scaling]
        return self.slow_turns or slow, self.fast_turns or fast

    @property
    def gain(self) -> float:
        """What multiplies the turned part of both queries and keys."""
        return self.magnitude or (1 + 0.1 * math.log(self.factor) if self.scaling == "yarn" else 1.0)

    def context_before(self, seq_len: int) -> int:
        return self.original_context or max(1, round(seq_len / self.factor))

    def in_windows(self) -> "Rope":
        return self if self.local_theta is None else Rope(theta=self.local_theta, pairing=self.pairing)

    def span(self, head_width: int) -> tuple[int, int]:
        """How many of a head's first dimensions are paired up, and how many of those pairs turn."""
        return head_width, head_width // 2

    def check(self, shape: Shape) -> None:
        if shape.head_width % 2:
            raise ValueError(
                f"position={self.kind} turns pairs, but a head has {shape.head_width} dimensions. "
                f"Set model.head_dim={shape.head_width + 1}."
            )
        paired, _ = self.span(shape.head_width)
        if self.scaling == "ntk" and paired <= 2:
            raise ValueError("position.scaling=ntk keeps the fastest pair, and a head has no other.")

    def build(self, shape: Shape, seq_len: int) -> Scheme:
        return _Rotary(self, seq_len)


class _FractionOfRope(Rope):
    fraction: float = Field(default=0.25, gt=0, le=1)

    def pairs(self, head_width: int) -> int:
        return int(self.fraction * head_width + 1e-9) // 2

    def check(self, shape: Shape) -> None:
        if not self.pairs(shape.head_width):
            raise ValueError(
                f"position.fraction={self.fraction} turns none of a head's {shape.head_width} dimensions. "
                f"The least that turns a pair is {2 / shape.head_width:.3g}."
            )
        super().check(shape)


class PartialRope(_FractionOfRope, kind="partial_rope", static=True):
    """The whole range of frequencies, spread over a fraction of the head. GPT-NeoX (Black et al. 2022)."""

    def span(self, head_width: int) -> tuple[int, int]:
        return 2 * self.pairs(head_width), self.pairs(head_width)


class PRope(_FractionOfRope, kind="p_rope", static=True):
    """The fastest fraction of the whole head's frequencies; the rest stand still. Barbero et al. 2024."""

    def span(self, head_width: int) -> tuple[int, int]:
        return head_width, self.pairs(head_width)


class _Rotary(Scheme):
    def __init__(self, spec: Rope, seq_len: int) -> None:
        super().__init__()
        self.span = spec.span
        self.theta = spec.theta
        self.gain = spec.gain
        self.scaling = spec.scaling
        self.factor = spec.factor
        self.context = spec.context_before(seq_len)
        self.whole_pairs = spec.whole_pairs
        self.turns = spec.turns if spec.scaling in _TURNS else (0.0, 0.0)
        self.pair_shape, self.pair_dim = ((2, -1), -2) if spec.pairing == "half" else ((-1, 2), -1)

    def rotate(self, q_BTHK: Tensor, k_BTHK: Tensor, positions_T: Tensor) -> tuple[Tensor, Tensor]:
        width, turning = self.span(q_BTHK.shape[-1])
        index_F = torch.arange(width // 2, device=positions_T.device)
        rates_F = frequencies(self.theta, width, index_F.device)
        if self.scaling != "none":
            rates_F = rates_F * self._slowing(index_F, rates_F, width)
        angles_TF = positions_T.float()[:, None] * (rates_F * (index_F < turning))
        # Stacking makes the compiler store the table, and not recompute it for every row and head.
        cos_T1F, sin_T1F = (self.gain * torch.stack([angles_TF.cos(), angles_TF.sin()]))[:, :, None]
        return self._turn(q_BTHK, cos_T1F, sin_T1F), self._turn(k_BTHK, cos_T1F, sin_T1F)

    def _slowing(self, index_F: Tensor, rates_F: Tensor, width: int) -> Tensor | float:
        if self.scaling == "linear":
            return 1 / self.factor
        if self.scaling == "ntk":
            return torch.pow(self.factor, -2 * index_F / (width - 2))
        slow, fast = self.turns
        if self.scaling == "llama3":  # a ramp over the turns
            slowed_F = (fast - rates_F * self.context / (2 * math.pi)) / (fast - slow)
        else:  # a ramp over the pairs
            first, last = (width / 2 * math.log(self.context / (2 * math.pi * n), self.theta) for n in (fast, slow))
            if self.whole_pairs:  # as in YaRN's code
                first = math.floor(first)
                last = math.ceil(last)
            first = max(first, 0)
            last = min(last, width - 1)
            slowed_F = (index_F - first) / (last - first or 1e-3)
        return 1 - slowed_F.clamp(0, 1) * (1 - 1 / self.factor)

    def _turn(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width = 2 * cos.shape[-1]
        whole = width == x.shape[-1]
        a, b = (x if whole else x[..., :width]).unflatten(-1, self.pair_shape).unbind(self.pair_dim)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], self.pair_dim).flatten(-2).type_as(x)
        return turned if whole else torch.cat([turned, x[..., width:]], dim=-1)
