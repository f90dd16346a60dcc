"""The description of an attention computation, and what a kernel does with one."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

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
    bias: Literal["linear", "any"] | None = None  # linear: a fixed slope per head, times the distance
    documents: bool = False  # whether a query sees only its own document
    dropout: float = 0.0

    @property
    def plain(self) -> bool:
        return self.mask == Causal() and self.cap is None and not self.bias and not self.documents


@dataclass(frozen=True)
class Hardware:
    cuda: bool = False
    bf16: bool = False
    generation: int = 0  # the major number of the GPU's compute capability
    flash_attn: frozenset[int] = frozenset()  # the installed versions


class Kernel(nn.Module):
    """Takes and gives (batch, positions, heads, head width). Keys and values may have fewer heads."""

    traceable: ClassVar[bool] = True  # whether a block that calls it compiles as one graph

    def __init__(self, scoring: Scoring) -> None:
        super().__init__()
        self.scoring = scoring

    @classmethod
    def obstacle(cls, scoring: Scoring, hardware: Hardware) -> str | None:
        """Why this kernel cannot train with this scoring, if it cannot."""
        return None

    @staticmethod
    def describe_documents(documents_BT: Tensor) -> Tensor:
        """From each token's document number, what `forward` takes. It is made once for all layers."""
        return documents_BT

    def prepare(self, seq_len: int, device: torch.device) -> None:
        """Do ahead of compilation whatever depends only on the length."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None, documents: Tensor | None) -> Tensor: ...

    @property
    def dropout(self) -> float:
        return self.scoring.dropout if self.training else 0.0

    def additive_mask(self, q: Tensor, bias: ScoreBias | None, documents_BT: Tensor | None) -> Tensor:
        index = torch.arange(q.shape[1], device=q.device)
        return self.added(index[:, None], index, q.shape[2], bias, documents_BT)

    def added(self, query: Tensor, key: Tensor, heads: int, bias: ScoreBias | None, documents: Tensor | None) -> Tensor:
        """The bias, and minus infinity on hidden keys, in fp32.

        For indices that broadcast to (..., T, S), it is (batch or 1, ..., heads or 1, T, S).
        """
        query, key = query.unsqueeze(-3), key.unsqueeze(-3) if key.ndim > 1 else key[None, None]
        allowed = self.scoring.mask.allows(query, key)[None]
        if documents is not None:
            allowed = allowed & (documents[:, query] == documents[:, key.clamp(max=documents.shape[1] - 1)])
        head = torch.arange(heads, device=query.device)[:, None, None]
        return torch.where(allowed, 0.0 if bias is None else bias(head, query, key), -torch.inf)
