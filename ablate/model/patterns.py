"""How the layers differ: a list of edits to the base layer, tiled over the depth."""

from abc import abstractmethod
from dataclasses import replace

from pydantic import Field

from ablate.model.layer import Layer
from ablate.model.masks import Chunk, Stride, Window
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
        return replace(base, mask=mask(_shorter("window", self.window, base.seq_len)))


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
        if base.position.acts_on in ("embedding", "nothing"):
            raise ValueError(
                f"pattern={self.kind} takes the positions out of the global layers' attention, and "
                f"position={base.position.kind} puts none there. Use pattern=local_global or position=rope."
            )
        return [self.local(base)] * self.ratio + [replace(base, position=NoPosition())]


class Chunked(_Windowed, kind="chunked"):
    """Every layer sees only its own block of `window` positions, as Llama 4's local layers do."""

    def period(self, base: Layer) -> list[Layer]:
        return [self.local(base, Chunk)]


class Strided(Pattern, kind="strided"):
    """The last `stride` keys and every `stride`-th before them, merged in each head. Child et al. 2019."""

    stride: int = Field(ge=2)

    def period(self, base: Layer) -> list[Layer]:
        # At one less than the context, the only key outside the window is on the stride.
        return [replace(base, mask=Stride(_shorter("stride", self.stride, base.seq_len, by=2)))]


def _shorter(field: str, size: int, seq_len: int, by: int = 1) -> int:
    if size > seq_len - by:
        raise ValueError(
            f"pattern.{field}={size} hides nothing in a context of train.seq_len={seq_len}. "
            f"The largest that does is {seq_len - by}."
        )
    return size
