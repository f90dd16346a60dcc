"""What a layer is built from, and what its two branches have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from ablate.model.activations import Activation
from ablate.model.masks import Causal
from ablate.model.norms import Norm, NormPlacement
from ablate.model.parameters import Linear, Role, project, with_roles
from ablate.model.positions import Position, Scheme, hooks_of
from ablate.model.shape import Shape
from ablate.model.stability import Stability
from ablate.spec import Option


class Cache(dict[nn.Module, tuple[Tensor, ...]]):
    """Each branch's decoding state. The first call brings the whole prompt, and each later one a single token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity  # the most tokens that will be seen
        self.position = 0  # of the first token in this call

    def size(self) -> int:
        """In bytes."""
        return sum(tensor.nbytes for state in self.values() for tensor in state)


class Frame(NamedTuple):
    """What a branch is told about the tokens, besides their values."""

    positions: Tensor
    scheme: Scheme
    documents: Tensor | None = None  # where they are masked: the document of every token so far, (B, all positions)
    packed: Tensor | None = None  # the same, in the form that the attention kernel takes
    cache: Cache | None = None  # while decoding


class Branch(nn.Module):
    """Maps (batch, positions, width) to an update of the residual stream."""

    # Whether it keeps its own state in `frame.cache`. Any other mixer decodes by seeing all its inputs again.
    caches: ClassVar[bool] = False

    @abstractmethod
    def forward(self, x: Tensor, frame: Frame) -> Tensor: ...

    def forward_flops(self, seq_len: int) -> float:
        """FLOPs of the matrix products, per token. A plug-in's are measured instead, as is its cache."""
        matrices = (Role.HIDDEN, Role.RESIDUAL)
        return 2 * sum(parameter.numel() for _, parameter, role in with_roles(self) if role in matrices)

    def cache_bytes(self, seq_len: int) -> int:
        """What a 16-bit model keeps to decode one sequence of this length."""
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
    """The branch that moves information between positions."""

    def check(self, layer: "Layer") -> None:
        """Raise ValueError if the mixer cannot serve this layer."""

    @abstractmethod
    def build(self, layer: "Layer") -> nn.Module:
        """A `Branch`, or any module that takes the stream alone."""


class FeedForward(Option, group="ffn"):
    """The branch that works on each position alone."""

    @abstractmethod
    def build(self, layer: "Layer") -> nn.Module:
        """A `Branch`, or any module that takes the stream alone."""


@dataclass(frozen=True)
class Layer:
    shape: Shape
    seq_len: int
    placement: NormPlacement
    norm: Norm
    mixer: Mixer
    ffn: FeedForward
    mask: Causal
    position: Position
    activation: Activation
    stability: Stability
    kernel: str = "dense"

    @property
    def ffn_width(self) -> int:
        return self.shape.ffn_width(self.activation.gated)

    @property
    def position_hooks(self) -> frozenset[str]:
        return hooks_of(self.position, self.shape, self.seq_len)

    def build_norm(self) -> nn.Module:
        return self.norm.build(self.shape.d_model)

    def build_mixer(self) -> Branch:
        mixer = _as_branch(self.mixer.build(self))
        mixer.__dict__["is_mixer"] = True
        return mixer

    def build_ffn(self) -> Branch:
        return _as_branch(self.ffn.build(self))


def mixers_in(model: nn.Module) -> list[Branch]:
    """The branches that `build_mixer` made, under whatever names a block keeps them."""
    return [module for module in model.modules() if isinstance(module, Branch) and "is_mixer" in module.__dict__]


def _as_branch(module: nn.Module) -> Branch:
    return module if isinstance(module, Branch) else _StreamOnly(module)


class _StreamOnly(Branch):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        update: Tensor = self.module(x)
        return update
