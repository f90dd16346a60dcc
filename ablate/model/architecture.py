"""Everything that decides what function a model computes, checked as a whole."""

from typing import Self

from pydantic import Field, model_validator

from ablate.model.activations import Activation
from ablate.model.block import Block
from ablate.model.init import Init
from ablate.model.kernels.base import Hardware
from ablate.model.kernels.choice import choose_kernel
from ablate.model.layer import Layer, Mixer
from ablate.model.masks import Causal
from ablate.model.mixers.attention import Attention
from ablate.model.norms import Norm, NormPlacement
from ablate.model.patterns import Pattern
from ablate.model.positions import Position
from ablate.model.shape import Shape
from ablate.model.stability import Stability
from ablate.spec import Spec


class Design(Spec):
    """The config's model groups."""

    norm_placement: NormPlacement
    norm: Norm
    activation: Activation
    position: Position
    block: Block
    attention: Mixer
    pattern: Pattern
    stability: Stability
    init: Init
    model: Shape

    def sized(self, vocab_size: int, seq_len: int, separator: int | None) -> "Architecture":
        design = {name: getattr(self, name) for name in Design.model_fields}
        return Architecture.parse({**design, "vocab_size": vocab_size, "seq_len": seq_len, "separator": separator})


class Architecture(Design):
    vocab_size: int = Field(ge=2)
    seq_len: int = Field(ge=1)
    separator: int | None  # the token that starts a document

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.model.mask_documents and self.separator is None:
            raise ValueError("model.mask_documents=true needs the tokenizer, to know where a document starts.")
        self.position.check(self.model)
        self.attention.check(self.model)
        period = self._period()
        self.block.check(period[0])
        if len(period) > self.model.n_layers:
            raise ValueError(
                f"pattern={self.pattern.kind} repeats every {len(period)} layers, and "
                f"model.n_layers={self.model.n_layers} never reaches its last. "
                f"Use model.n_layers={len(period)} or a shorter pattern."
            )
        return self

    def _period(self) -> list[Layer]:
        base = Layer(
            shape=self.model,
            seq_len=self.seq_len,
            placement=self.norm_placement,
            norm=self.norm,
            mixer=self.attention,
            mask=Causal(),
            position=self.position,
            activation=self.activation,
            stability=self.stability,
        )
        return self.pattern.period(base)

    def layers(self) -> list[Layer]:
        period = self._period()
        return [period[index % len(period)] for index in range(self.model.n_layers)]

    def kernel(self, hardware: Hardware, wanted: str | None = None) -> str:
        """`wanted` replaces the spec's own `attention.kernel`."""
        scorings = [it.mixer.scoring(it) for it in self._period() if isinstance(it.mixer, Attention)]
        wanted = wanted or (self.attention.kernel if isinstance(self.attention, Attention) else "auto")
        return choose_kernel(wanted, scorings, hardware, self.seq_len)
