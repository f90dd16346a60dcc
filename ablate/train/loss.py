"""The training objective."""

import torch
from torch import Tensor, nn

from ablate.data.batches import IGNORE
from ablate.model.transformer import Transformer


class Objective(nn.Module):
    """Sums over the scored tokens, so that micro-batches and ranks add up to exactly one batch."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model
        z_loss = model.architecture.stability.z_loss
        self.z_weight = z_loss.weight if z_loss else 0.0
        self.score = self._score

    def compile_parts(self, *, whole_graphs: bool) -> None:
        """Blocks compile one by one, so that equal blocks compile once whatever the depth."""
        for block in self.model.blocks:
            block.compile(fullgraph=whole_graphs, dynamic=False)
        self.score = torch.compile(self._score, fullgraph=True, dynamic=False)

    def forward(self, tokens_BT: Tensor, targets_BT: Tensor) -> tuple[Tensor, Tensor]:
        """What to differentiate, and the cross-entropy alone, which is what is reported."""
        return self.score(self.model.stream(tokens_BT), targets_BT)

    def _score(self, x_BTD: Tensor, targets_BT: Tensor) -> tuple[Tensor, Tensor]:
        logits_NV, targets_N = self.model.logits(x_BTD).flatten(0, 1), targets_BT.flatten()
        nats = nn.functional.cross_entropy(logits_NV, targets_N, ignore_index=IGNORE, reduction="sum")
        if not self.z_weight:
            return nats, nats.detach()
        squares = logits_NV.logsumexp(-1).square() * (targets_N != IGNORE)
        return nats + self.z_weight * squares.sum(), nats.detach()
