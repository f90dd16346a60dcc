"""The usual feed-forward branch."""

from collections.abc import Sequence

from torch import Tensor, nn

from ablate.model.layer import FeedForward, Frame, Layer, ProjectingBranch
from ablate.model.parameters import Linear, Role


class Mlp(FeedForward, kind="mlp"):
    """down(activation(up(x))), or down(activation(gate(x)) * up(x)) for a gated activation."""

    def build(self, layer: Layer) -> nn.Module:
        return _Mlp(layer)


class _Mlp(ProjectingBranch):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        d_model, hidden, bias = layer.shape.d_model, layer.ffn_width, layer.shape.has_bias("ffn")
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
