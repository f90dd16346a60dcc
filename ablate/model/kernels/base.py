"""The description of an attention computation, and what a kernel does with one."""

from abc import abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ablate.model.masks import Causal
from ablate.model.positions import ScoreBias


@dataclass(frozen=True)
class Scoring:
    """Scores are scaled, capped, biased and then masked. A cap after the mask would leak the future."""

    head_dim: int
    scale: float
    mask: Causal = field(default_factory=Causal)
    cap: float | None = None
    biased: bool = False
    dropout: float = 0.0

    @property
    def plain(self) -> bool:
        return self.mask == Causal() and self.cap is None and not self.biased


@dataclass(frozen=True)
class Hardware:
    cuda: bool = False
    bf16: bool = False
    flash_attn: bool = False


class Kernel(nn.Module):
    """Takes and gives (batch, positions, heads, head width). Keys and values may have fewer heads."""

    def __init__(self, scoring: Scoring) -> None:
        super().__init__()
        self.scoring = scoring

    @staticmethod
    def obstacle(scoring: Scoring, hardware: Hardware) -> str | None:
        """Why this kernel cannot train with this scoring, if it cannot."""
        return None

    def prepare(self, seq_len: int, device: torch.device) -> None:
        """Do ahead of compilation whatever depends only on the length."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None) -> Tensor: ...

    @property
    def dropout(self) -> float:
        return self.scoring.dropout if self.training else 0.0

    def additive_mask(self, q: Tensor, bias: ScoreBias | None) -> Tensor:
        """The bias, and minus infinity on hidden keys, as (1, heads or 1, positions, positions) in fp32."""
        _, length, heads, _ = q.shape
        key = torch.arange(length, device=q.device)
        query, head = key[:, None], torch.arange(heads, device=q.device)[:, None, None]
        added = q.new_zeros(1, 1, 1, dtype=torch.float32) if bias is None else bias(head, query, key)
        return torch.where(self.scoring.mask.allows(query, key), added, -torch.inf)[None]
