"""The branch that works on each position alone."""

from collections.abc import Sequence

from torch import Tensor

from ablate.model.layer import Frame, Layer, ProjectingBranch
from ablate.model.parameters import Linear, Role

# The most that rounding may change the width by. It keeps parameter matching within its 0.5%.
_ROUNDING = 0.004


def hidden_width(d_model: int, ratio: float, gated: bool) -> int:
    """ratio * d_model, or 2/3 of it for a gated unit's three matrices, at a size that hardware likes."""
    exact = ratio * d_model * (2 / 3 if gated else 1)
    rounded = (round(exact / multiple) * multiple for multiple in (64, 32, 16, 8, 4, 2))
    return next((width for width in rounded if abs(width - exact) <= _ROUNDING * exact), max(1, round(exact)))


class FeedForward(ProjectingBranch):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        d_model, bias = layer.shape.d_model, layer.shape.has_bias("ffn")
        hidden = hidden_width(d_model, layer.shape.ffn_ratio, layer.activation.gated)
        self.gate = Linear(d_model, hidden, bias=bias) if layer.activation.gated else None
        self.up = Linear(d_model, hidden, bias=bias)
        self.activation = layer.activation.build()
        self.down = Linear(hidden, d_model, bias=bias, role=Role.RESIDUAL)

    def projections(self) -> list[Linear]:
        return [self.up] if self.gate is None else [self.gate, self.up]

    def finish(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        hidden = self.activation(projected[0])
        update: Tensor = self.down(hidden if self.gate is None else hidden * projected[1])
        return update
