"""How a model's settings follow its width and depth, so that one learning rate suits every size.

Every rule is a factor on what `standard` gives the base model. At the base size each factor is 1.
"""

import math
from dataclasses import dataclass

from pydantic import Field

from ablate.model.parameters import Role
from ablate.model.shape import Shape
from ablate.spec import Option


@dataclass(frozen=True)
class Ratios:
    """A model's size over the base model's."""

    width: float = 1.0
    head: float = 1.0
    depth: float = 1.0


@dataclass(frozen=True)
class Weight:
    """A parameter, as far as its rule depends on it."""

    role: Role
    rows: int
    columns: int  # the inputs that each output sums over; 1 for a gain, a bias or a table
    row_ratio: float  # its rows over those that it has in the base model
    column_ratio: float
    in_layer: bool
    between_layers: bool  # it weighs the stream before or after each layer


@dataclass(frozen=True)
class Rule:
    init: float = 1.0  # on the standard deviation
    adamw_lr: float = 1.0
    muon_lr: float = 1.0
    eps: float = 1.0


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    scores: float = 1.0
    branch: float = 1.0
    logits: float = 1.0


def rule_for(weight: Weight, ratios: Ratios) -> Rule:
    """Table 1 of Dey et al. 2025, and for Muon the spectral condition of Yang et al. 2023.

    Weight decay has no column: it is divided by the learning rate's factor, so that weights shrink as fast as in
    the base model.
    """
    # A gradient is spread over the units of its layer, and over the layers. Epsilon has to stay below it.
    eps = 1 / (weight.column_ratio if weight.role is Role.HEAD else weight.row_ratio)
    if weight.in_layer:
        eps /= ratios.depth
    if weight.role is Role.HEAD:  # its multiplier does the scaling, so that it can be tied to the embedding
        return Rule(eps=eps)
    if weight.between_layers and weight.row_ratio == 1:
        return Rule(adamw_lr=1 / ratios.depth, eps=eps)
    # ablate's Muon scales its update by the root of the longer side, which has to be taken out again.
    base_longer = max(weight.rows / weight.row_ratio, weight.columns / weight.column_ratio)
    longer_ratio = max(weight.rows, weight.columns) / base_longer
    return Rule(
        init=weight.column_ratio**-0.5,
        adamw_lr=1 / weight.column_ratio,
        muon_lr=math.sqrt(weight.row_ratio / weight.column_ratio / longer_ratio),
        eps=eps,
    )


def multipliers_for(ratios: Ratios, *, scales_embeddings: bool, has_own_score_scale: bool) -> Multipliers:
    """The embedding keeps its base scale, and scores fall with the head's width and not with its root."""
    return Multipliers(
        embedding=ratios.width**-0.5 if scales_embeddings else 1.0,
        scores=1 / ratios.head if has_own_score_scale else ratios.head**-0.5,
        branch=1 / ratios.depth,
        logits=1 / ratios.width,
    )


class Parametrization(Option, group="parametrization"):
    def ratios(self, shape: Shape) -> Ratios:
        return Ratios()


class Standard(Parametrization, kind="standard", static=True):
    """Nothing follows the size but what the init makes of each matrix's shape."""


class MaximalUpdate(Parametrization, kind="mup", static=True):
    """Each layer's update keeps its size as the model widens. muP (Yang and Hu 2021)."""

    base_width: int = Field(default=128, ge=2, le=2**20)
    base_head_dim: int = Field(default=32, ge=1, le=2**16)

    def ratios(self, shape: Shape) -> Ratios:
        return Ratios(shape.d_model / self.base_width, shape.head_width / self.base_head_dim)


class Complete(MaximalUpdate, kind="completep", static=True):
    """muP, with each branch divided by the depth. CompleteP (Dey et al. 2025)."""

    base_depth: int = Field(default=4, ge=1, le=4096)

    def ratios(self, shape: Shape) -> Ratios:
        of_width = super().ratios(shape)
        return Ratios(of_width.width, of_width.head, shape.n_layers * shape.loops / self.base_depth)
