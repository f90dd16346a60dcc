"""An objective: a second head also names the token before each position, so the stream has to keep it.

ablate check --plugin examples/previous_token.py objective=previous_token
"""

import torch.nn.functional as F
from torch import Tensor, nn

import ablate


class PreviousToken(ablate.Objective, kind="previous_token"):
    weight: float = 0.1

    def build(self, shape: ablate.Shape, vocab_size: int) -> nn.Module:
        return LookBack(shape.d_model, vocab_size, self.weight)


class LookBack(nn.Module):
    def __init__(self, width: int, vocab_size: int, weight: float) -> None:
        super().__init__()
        self.norm, self.weight = nn.RMSNorm(width), weight
        self.head = ablate.Linear(width, vocab_size, role=ablate.Role.HEAD)

    def forward(self, outputs: ablate.Outputs) -> Tensor:
        logits = self.head(self.norm(outputs.stream[:, 1:].float())).float()
        previous = outputs.tokens[:, :-1]
        loss = F.cross_entropy(logits.flatten(0, 1), previous.flatten(), reduction="sum")  # a sum, not a mean
        self.metrics = {"previous_token_loss": loss / previous.numel()}
        return outputs.next_token_loss + self.weight * loss
