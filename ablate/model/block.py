"""How a layer's two branches and their norms are wired."""

from abc import abstractmethod

from torch import Tensor, nn

from ablate.model.layer import Frame, Layer, ProjectingBranch
from ablate.model.norms import Nonparametric
from ablate.model.parameters import project
from ablate.spec import Option


class Block(Option, group="block"):
    def check(self, layer: Layer) -> None:
        """Raise ValueError if a field would change nothing in this layer."""

    @abstractmethod
    def build(self, layer: Layer) -> nn.Module:
        """A module whose `forward(x, frame)` gives the stream after the layer."""


class Serial(Block, kind="serial"):
    """h = x + attention(x), then h + ffn(h). Vaswani et al. 2017."""

    def build(self, layer: Layer) -> nn.Module:
        return _SerialBlock(layer)


class Parallel(Block, kind="parallel"):
    """x + attention(x) + ffn(x), behind one norm (GPT-J, Wang and Komatsuzaki 2021) or two (GPT-NeoX)."""

    shared_norm: bool = True

    def check(self, layer: Layer) -> None:
        if not self.shared_norm and not layer.placement.on_input:
            raise ValueError(
                f"block.shared_norm=false gives each branch its own input norm, and "
                f"norm_placement={layer.placement.kind} has none. Use norm_placement=pre or double."
            )
        if not self.shared_norm and isinstance(layer.norm, Nonparametric):
            raise ValueError("block.shared_norm=false changes nothing: two nonparametric norms are equal.")

    def build(self, layer: Layer) -> nn.Module:
        return _ParallelBlock(layer, self.shared_norm)


def _slot(layer: Layer, filled: bool) -> nn.Module:
    return layer.build_norm() if filled else nn.Identity()


class _Branches(nn.Module):
    """What both wirings hold, under the same names so that their runs start from the same weights."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.mixer_input = _slot(layer, layer.placement.on_input)
        self.mixer = layer.build_mixer()
        self.mixer_output = _slot(layer, layer.placement.on_output)
        self.ffn = layer.build_ffn()
        self.ffn_output = _slot(layer, layer.placement.on_output)
        self.ffn_stream = _slot(layer, layer.placement.on_stream)
        self.dropout = nn.Dropout(layer.shape.dropout)


class _SerialBlock(_Branches):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.mixer_stream = _slot(layer, layer.placement.on_stream)
        self.ffn_input = _slot(layer, layer.placement.on_input)

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        mixed = self.mixer(self.mixer_input(x), frame)
        mixed = self.dropout(self.mixer_output(mixed))
        x = self.mixer_stream(x + mixed)

        fed = self.ffn(self.ffn_input(x), frame)
        fed = self.dropout(self.ffn_output(fed))
        output: Tensor = self.ffn_stream(x + fed)
        return output


class _ParallelBlock(_Branches):
    def __init__(self, layer: Layer, shared_norm: bool) -> None:
        super().__init__(layer)
        self.ffn_input = None if shared_norm else _slot(layer, layer.placement.on_input)
        # Fusing goes round `forward`, which a subclass may have changed.
        forwards = {type(self.mixer).forward, type(self.ffn).forward}
        self.fused = shared_norm and forwards == {ProjectingBranch.forward}

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        mixed, fed = self._both(x, frame)
        mixed = self.dropout(self.mixer_output(mixed))
        fed = self.dropout(self.ffn_output(fed))
        output: Tensor = self.ffn_stream(x + mixed + fed)
        return output

    def _both(self, x: Tensor, frame: Frame) -> tuple[Tensor, Tensor]:
        normed = self.mixer_input(x)
        if self.fused and isinstance(self.mixer, ProjectingBranch) and isinstance(self.ffn, ProjectingBranch):
            first = self.mixer.projections()
            parts = project(normed, first + self.ffn.projections())
            return self.mixer.finish(parts[: len(first)], frame), self.ffn.finish(parts[len(first) :], frame)
        ffn_input = normed if self.ffn_input is None else self.ffn_input(x)
        return self.mixer(normed, frame), self.ffn(ffn_input, frame)
