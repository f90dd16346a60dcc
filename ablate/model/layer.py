"""What a layer is built from, and what its two branches have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from ablate.model.activations import Activation
from ablate.model.masks import Causal
from ablate.model.norms import Norm, NormPlacement
from ablate.model.parameters import Linear, Role, project, with_roles
from ablate.model.positions import Position, Scheme
from ablate.model.shape import Shape
from ablate.model.stability import Stability
from ablate.spec import Option


class Frame(NamedTuple):
    """What a branch is told about the tokens, besides their values."""

    positions: Tensor
    scheme: Scheme
    documents: Tensor | None = None  # where they are masked, in the form that the attention kernel takes


class Branch(nn.Module):
    """Maps (batch, positions, width) to an update of the residual stream."""

    @abstractmethod
    def forward(self, x: Tensor, frame: Frame) -> Tensor: ...

    def forward_flops(self, seq_len: int) -> float:
        """FLOPs of the matrix products, per token."""
        matrices = (Role.HIDDEN, Role.RESIDUAL)
        return 2 * sum(parameter.numel() for _, parameter, role in with_roles(self) if role in matrices)

    def cached_values(self, seq_len: int) -> int:
        """How many numbers decoding one sequence of this length has to keep."""
        return 0


class ProjectingBranch(Branch):
    """A branch that starts with projections of its input, which a block may fuse with another's."""

    @abstractmethod
    def projections(self) -> list[Linear]: ...

    @abstractmethod
    def finish(self, projected: Sequence[Tensor], frame: Frame) -> Tensor: ...

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        return self.finish(project(x, self.projections()), frame)


class Mixer(Option, group="attention"):
    def check(self, shape: Shape) -> None:
        """Raise ValueError if the mixer cannot serve this shape."""

    @abstractmethod
    def build(self, layer: "Layer", kernel: str) -> Branch: ...


@dataclass(frozen=True)
class Layer:
    shape: Shape
    seq_len: int
    placement: NormPlacement
    norm: Norm
    mixer: Mixer
    mask: Causal
    position: Position
    activation: Activation
    stability: Stability
