"""Everything that decides what function a model computes, checked as a whole."""

from dataclasses import replace
from typing import Any, Self

from pydantic import Field, model_validator

import ablate.model.mixers.latent  # noqa: F401  (it joins its group as it is imported)
from ablate.model.activations import Activation
from ablate.model.block import Block
from ablate.model.feedforward import Mlp
from ablate.model.init import Init
from ablate.model.kernels.base import Hardware, Scoring
from ablate.model.kernels.choice import choose_kernel
from ablate.model.layer import FeedForward, Layer, Mixer
from ablate.model.masks import Causal, Chunk, Window
from ablate.model.mixers.attention import Attention, MultiHead
from ablate.model.mixers.deltanet import DeltaNet
from ablate.model.norms import Norm, NormPlacement
from ablate.model.patterns import Pattern
from ablate.model.positions import NoPosition, Position
from ablate.model.rope import Rope
from ablate.model.shape import Shape
from ablate.model.stability import Stability
from ablate.spec import Spec, is_built_in


class Design(Spec):
    """The config's model groups."""

    norm_placement: NormPlacement
    norm: Norm
    activation: Activation
    position: Position
    block: Block
    attention: Mixer
    ffn: FeedForward = Mlp()
    pattern: Pattern
    stability: Stability
    init: Init
    model: Shape

    def groups(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Design.model_fields}

    @property
    def built_in(self) -> bool:
        return all(map(is_built_in, self.groups().values()))

    def sized(self, vocab_size: int, seq_len: int, separator: int | None) -> "Architecture":
        return Architecture.parse(
            {**self.groups(), "vocab_size": vocab_size, "seq_len": seq_len, "separator": separator}
        )


class Architecture(Design):
    vocab_size: int = Field(ge=2)
    seq_len: int = Field(ge=1)
    separator: int | None  # the token that starts a document

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.model.mask_documents and self.separator is None:
            raise ValueError("model.mask_documents=true needs the tokenizer, to know where a document starts.")
        self.position.check(self.model)
        period = self.period()
        for layer in period:
            layer.mixer.check(layer)
            if self.model.restart_positions:
                self._check_restarts(layer)
        if (
            getattr(self.position, "local_theta", None)
            and len({layer.position for layer in period} - {NoPosition()}) < 2
        ):
            raise ValueError(
                "position.local_theta sets windowed layers apart from global ones, and "
                f"pattern={self.pattern.kind} does not have positions in both. Set it to null."
            )
        self.block.check(period[0])
        if len(period) > self.model.n_layers:
            raise ValueError(
                f"pattern={self.pattern.kind} repeats every {len(period)} layers, and "
                f"model.n_layers={self.model.n_layers} never reaches its last. "
                f"Use model.n_layers={len(period)} or a shorter pattern."
            )
        return self

    def _check_restarts(self, layer: Layer) -> None:
        """Only the embedding is given the restarted positions, so nothing else may depend on the place in the row."""
        if not self.model.mask_documents:
            raise ValueError("model.restart_positions=true needs model.mask_documents=true.")
        if isinstance(layer.mask, Chunk):
            raise ValueError("model.restart_positions=true cannot move the chunks of attention, which follow the row.")
        if layer.position_hooks - {"embed"} and not layer.position.relative:
            raise ValueError(
                f"model.restart_positions=true cannot restart position={layer.position.kind}, which acts within "
                "attention. If it depends on distances alone, say so in its class with `relative = True`."
            )

    def base_layer(self) -> Layer:
        """The layer that the pattern edits."""
        return Layer(
            shape=self.model,
            seq_len=self.seq_len,
            placement=self.norm_placement,
            norm=self.norm,
            mixer=self.attention,
            ffn=self.ffn,
            mask=Causal(),
            position=self.position,
            activation=self.activation,
            stability=self.stability,
        )

    def period(self) -> list[Layer]:
        return [
            replace(layer, position=layer.position.in_windows())
            if isinstance(layer.mask, Window | Chunk) and isinstance(layer.position, Rope)
            else layer
            for layer in self.pattern.period(self.base_layer())
        ]

    def at_length(self, seq_len: int) -> "Architecture":
        """A copy with another context length. Window sizes do not change."""
        return Architecture.parse(self.dump() | {"seq_len": seq_len})

    def layers(self, kernel: str = "dense") -> list[Layer]:
        period = [replace(layer, kernel=kernel) for layer in self.period()]
        return [period[index % len(period)] for index in range(self.model.n_layers)]

    def kernel(self, hardware: Hardware, wanted: str | None = None, length: int | None = None) -> str:
        """`wanted` replaces the spec's own `attention.kernel`, and `length` its context."""
        return choose_kernel(wanted or self.wanted_kernel, self.scorings(), hardware, length or self.seq_len)

    @property
    def wanted_kernel(self) -> str:
        return self._attention.kernel

    def scorings(self) -> list[Scoring]:
        """What the attention layers of one period ask of a kernel."""
        return [self._attention.scoring(layer) for layer in self.period() if not isinstance(layer.mixer, DeltaNet)]

    @property
    def _attention(self) -> Attention:
        """A plug-in's mixer may have an attention inside."""
        return self.attention if isinstance(self.attention, Attention) else MultiHead()
