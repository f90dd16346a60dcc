"""How the layers differ: a list of edits to the base layer, tiled over the depth."""

from abc import abstractmethod
from dataclasses import replace

from pydantic import Field

from ablate.model.layer import Layer
from ablate.model.masks import Chunk, Stride, Window
from ablate.model.mixers.deltanet import DeltaNet
from ablate.model.positions import NoPosition
from ablate.spec import Option


class Pattern(Option, group="pattern"):
    @abstractmethod
    def period(self, base: Layer) -> list[Layer]:
        """The layers that repeat. Raises ValueError where an edit would change nothing."""


class Full(Pattern, kind="full"):
    """Every layer sees every earlier token."""

    def period(self, base: Layer) -> list[Layer]:
        return [base]


class _Windowed(Pattern):
    window: int = Field(ge=1)

    def local(self, base: Layer, mask: type[Window | Chunk] = Window) -> Layer:
        check_window_fits("window", self.window, base.seq_len)
        return replace(base, mask=mask(self.window))


class Sliding(_Windowed, kind="sliding"):
    """Every layer sees a window: 0 <= query - key < window. Mistral 7B (Jiang et al. 2023)."""

    def period(self, base: Layer) -> list[Layer]:
        return [self.local(base)]


class Alternating(_Windowed, kind="alternating"):
    """A windowed layer, then a global one. Gemma 2 (Gemma Team 2024)."""

    def period(self, base: Layer) -> list[Layer]:
        return [self.local(base), base]


class LocalGlobal(_Windowed, kind="local_global"):
    """`ratio` windowed layers, then a global one. Gemma 3 (Gemma Team 2025)."""

    ratio: int = Field(default=3, ge=1, le=4096)

    def period(self, base: Layer) -> list[Layer]:
        return [self.local(base)] * self.ratio + [base]


class LocalGlobalNope(LocalGlobal, kind="local_global_nope"):
    """`ratio` windowed layers with positions, then a global one with none. Yang et al. 2025."""

    def period(self, base: Layer) -> list[Layer]:
        return [self.local(base)] * self.ratio + [_without_positions(base, self.kind)]


class Chunked(_Windowed, kind="chunked"):
    """Every layer sees only its own block of `window` positions, as Llama 4's local layers do."""

    def period(self, base: Layer) -> list[Layer]:
        return [self.local(base, Chunk)]


class Strided(Pattern, kind="strided"):
    """The last `stride` keys and every `stride`-th before them, merged in each head. Child et al. 2019."""

    stride: int = Field(ge=2)

    def period(self, base: Layer) -> list[Layer]:
        # At one less than the context, the only key outside the window is on the stride.
        check_window_fits("stride", self.stride, base.seq_len, by=2)
        return [replace(base, mask=Stride(self.stride))]


class HybridDeltaNet(Pattern, kind="hybrid_deltanet"):
    """`ratio` gated DeltaNet layers, then one of attention. Qwen3-Next and Qwen3.5 (Qwen Team 2025)."""

    ratio: int = Field(default=3, ge=1, le=4096)
    key_heads: int | None = Field(default=None, ge=1, le=2**16)
    value_heads: int | None = Field(default=None, ge=1, le=2**16)
    key_dim: int | None = Field(default=None, ge=1, le=2**16)
    value_dim: int | None = Field(default=None, ge=1, le=2**16)
    conv_width: int = Field(default=4, ge=1, le=64)

    def period(self, base: Layer) -> list[Layer]:
        value_heads = self.value_heads or base.shape.n_heads
        key_heads = self.key_heads or value_heads
        if value_heads % key_heads:
            raise ValueError(f"pattern.key_heads={key_heads} does not divide the {value_heads} value heads.")
        mixer = DeltaNet(
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=self.key_dim or base.shape.head_width,
            value_dim=self.value_dim or base.shape.head_width,
            conv_width=self.conv_width,
        )
        return [replace(base, mixer=mixer)] * self.ratio + [base]


class Custom(Pattern, kind="custom"):
    """A letter for each layer: G global, L windowed, C chunked. In lower case the layer has no positions."""

    layers: str = Field(pattern=r"^[GLCglc]+$", max_length=4096)
    window: int | None = Field(default=None, ge=1)

    def period(self, base: Layer) -> list[Layer]:
        if (self.window is None) != (set(self.layers.upper()) == {"G"}):
            raise ValueError(f"pattern.layers={self.layers} takes a pattern.window if, and only if, it has L or C.")
        # A published model keeps its window in a shorter context, so the run's spec checks that it hides anything.
        masks = {"G": base.mask, "L": Window(self.window or 0), "C": Chunk(self.window or 0)}
        layers = [replace(base, mask=masks[letter.upper()]) for letter in self.layers]
        cases = zip(self.layers, layers, strict=True)
        return [layer if letter.isupper() else _without_positions(layer, self.kind) for letter, layer in cases]


def _without_positions(layer: Layer, kind: str) -> Layer:
    if layer.position_hooks <= {"embed"}:
        raise ValueError(
            f"pattern={kind} takes the positions out of some layers' attention, and "
            f"position={layer.position.kind} puts none there. Use another pattern, or position=rope."
        )
    return replace(layer, position=NoPosition())


def check_window_fits(field: str, size: int, seq_len: int, by: int = 1) -> None:
    if size > seq_len - by:
        raise ValueError(
            f"pattern.{field}={size} hides nothing in a context of train.seq_len={seq_len}. "
            f"The largest that does is {seq_len - by}."
        )
