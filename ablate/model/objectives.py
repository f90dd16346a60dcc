"""What a model is trained on. The loss that is reported is the plain next-token loss whatever this is.

Shapes: B batch, T positions, D width.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ablate.model.parameters import Linear, Role
from ablate.model.shape import Shape
from ablate.spec import Option


@dataclass(frozen=True)
class Outputs:
    """What an objective's module is given. Losses are sums over tokens, so that micro-batches and ranks add up."""

    IGNORE: ClassVar[int] = -100  # a target that is not scored

    stream: Tensor  # after the last layer and before the final norm, (B, T, D)
    tokens: Tensor  # (B, T)
    targets: Tensor  # the next tokens, (B, T)
    documents: Tensor | None  # each token's document, where they are masked
    next_token_loss: Tensor  # with any z-loss
    loss: Callable[[Tensor, Tensor], Tensor]  # the same for any stream and targets, through the final norm and head
    logits: Callable[[Tensor], Tensor]  # of any stream

    def targets_ahead(self, steps: int) -> Tensor:
        """The targets this many positions further on. Those past the row or the document are not scored."""
        targets = F.pad(self.targets, (0, steps), value=self.IGNORE)[:, steps:]
        if self.documents is None:
            return targets
        later = F.pad(self.documents, (0, steps), value=-1)[:, steps:]
        return torch.where(later == self.documents, targets, self.IGNORE)


class Objective(Option, group="objective"):
    @property
    def further_heads(self) -> int:
        """How often it calls `outputs.loss`, for the estimate of memory."""
        return 0

    @abstractmethod
    def build(self, shape: Shape, vocab_size: int) -> nn.Module:
        """A module whose `forward(outputs)` gives the loss to train on, summed over the tokens."""


class NextToken(Objective, kind="next_token", static=True):
    """The cross-entropy of the next token."""

    def build(self, shape: Shape, vocab_size: int) -> nn.Module:
        return _NextToken()


class _NextToken(nn.Module):
    def forward(self, outputs: Outputs) -> Tensor:
        return outputs.next_token_loss


class MultiToken(Objective, kind="multi_token", static=True):
    """Also predicts `ahead` further tokens, the i-th from x + W_i norm(x) through the same head, with its loss times
    weight^i. Gloeckle et al. 2024, with a matrix where they have a layer."""

    ahead: int = Field(default=2, ge=1, le=64)
    weight: float = Field(default=0.5, gt=0)

    @property
    def further_heads(self) -> int:
        return self.ahead

    def build(self, shape: Shape, vocab_size: int) -> nn.Module:
        return _FurtherHeads(self, shape.d_model, vocab_size)


class _FurtherHeads(nn.Module):
    def __init__(self, spec: MultiToken, width: int, vocab_size: int) -> None:
        super().__init__()
        self.weight = spec.weight
        self.flops_per_head = 2 * width * (width + vocab_size)
        self.heads = nn.ModuleList(Linear(width, width, role=Role.RESIDUAL) for _ in range(spec.ahead))

    def forward(self, outputs: Outputs) -> Tensor:
        x_BTD = outputs.stream
        total = outputs.next_token_loss
        normed_BTD = F.rms_norm(x_BTD.float(), x_BTD.shape[-1:], eps=1e-6)
        for steps, head in enumerate(self.heads, start=1):
            own_BTD = x_BTD + head(normed_BTD).type_as(x_BTD)
            total = total + self.weight**steps * outputs.loss(own_BTD, outputs.targets_ahead(steps))
        return total

    def forward_flops(self, seq_len: int) -> float:
        return len(self.heads) * self.flops_per_head
