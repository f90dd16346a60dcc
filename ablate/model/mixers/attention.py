"""Softmax attention. MHA, GQA and MQA are one module with a different number of key-value heads.

Shapes: B batch, T positions, H heads (fewer for keys and values), K head width.
"""

from abc import abstractmethod
from collections.abc import Sequence

from pydantic import Field
from torch import Tensor, nn

from ablate.model.kernels.base import Scoring
from ablate.model.kernels.choice import KERNELS, KernelChoice
from ablate.model.layer import Branch, Frame, Layer, Mixer, ProjectingBranch
from ablate.model.parameters import Linear, Role
from ablate.model.shape import Shape, nearest_divisor


class Attention(Mixer):
    """softmax(q k^T / sqrt(K)) v."""

    dropout: float = Field(default=0.0, ge=0, lt=1)
    kernel: KernelChoice = "auto"

    @abstractmethod
    def count_kv_heads(self, shape: Shape) -> int: ...

    def scoring(self, layer: Layer) -> Scoring:
        capped = layer.stability.attn_softcap
        return Scoring(
            head_dim=layer.shape.head_width,
            scale=layer.shape.head_width**-0.5,
            mask=layer.mask,
            cap=capped.cap if capped else None,
            bias=("linear" if layer.position.linear_bias else "any") if layer.position.acts_on == "scores" else None,
            documents=layer.shape.mask_documents,
            dropout=self.dropout,
        )

    def build(self, layer: Layer, kernel: str) -> Branch:
        return SelfAttention(self, layer, kernel)


class MultiHead(Attention, kind="mha"):
    """A key-value head for each query head. Vaswani et al. 2017."""

    def count_kv_heads(self, shape: Shape) -> int:
        return shape.n_heads


class GroupedQuery(Attention, kind="gqa"):
    """Query head h uses key-value head h // (heads / kv_heads). Ainslie et al. 2023."""

    kv_heads: int = Field(ge=1)

    def check(self, shape: Shape) -> None:
        if shape.n_heads % self.kv_heads:
            raise ValueError(
                f"attention.kv_heads={self.kv_heads} does not divide model.n_heads={shape.n_heads}. "
                f"The nearest that does is {nearest_divisor(shape.n_heads, self.kv_heads)}."
            )

    def count_kv_heads(self, shape: Shape) -> int:
        return self.kv_heads


class MultiQuery(Attention, kind="mqa"):
    """One key-value head for all query heads. Shazeer 2019."""

    def count_kv_heads(self, shape: Shape) -> int:
        return 1


class SelfAttention(ProjectingBranch):
    def __init__(self, spec: Attention, layer: Layer, kernel: str) -> None:
        super().__init__()
        shape, self.head_dim = layer.shape, layer.shape.head_width
        q_width, kv_width = shape.n_heads * self.head_dim, spec.count_kv_heads(shape) * self.head_dim
        self.q = Linear(shape.d_model, q_width, bias=shape.has_bias("qkv"))
        self.k = Linear(shape.d_model, kv_width, bias=shape.has_bias("qkv"))
        self.v = Linear(shape.d_model, kv_width, bias=shape.has_bias("qkv"))
        self.q_norm, self.k_norm = _qk_norm(layer, q_width), _qk_norm(layer, kv_width)
        self.kernel = KERNELS[kernel](spec.scoring(layer))
        self.out = Linear(q_width, shape.d_model, bias=shape.has_bias("attn_out"), role=Role.RESIDUAL)

    def projections(self) -> list[Linear]:
        return [self.q, self.k, self.v]

    def finish(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        q, k, v = projected
        q_BTHK, k_BTHK, v_BTHK = (x.unflatten(-1, (-1, self.head_dim)) for x in (self.q_norm(q), self.k_norm(k), v))
        q_BTHK, k_BTHK = frame.scheme.rotate(q_BTHK, k_BTHK, frame.positions)
        mixed_BTHK = self.kernel(q_BTHK, k_BTHK, v_BTHK, frame.scheme.score_bias(k.shape[1], k.device), frame.documents)
        update: Tensor = self.out(mixed_BTHK.flatten(-2))
        return update

    def forward_flops(self, seq_len: int) -> float:
        keys = sum(map(self.kernel.scoring.mask.keys_seen, range(seq_len))) / seq_len
        return super().forward_flops(seq_len) + 4 * self.q.out_features * keys

    def cached_values(self, seq_len: int) -> int:
        return 2 * self.k.out_features * self.kernel.scoring.mask.keys_cached(seq_len)


def _qk_norm(layer: Layer, width: int) -> nn.Module:
    if layer.stability.qk_norm is None:
        return nn.Identity()
    span = layer.shape.head_width if layer.stability.qk_norm.scope == "head" else width
    return _SpanNorm(layer.norm.build(span), span)


class _SpanNorm(nn.Module):
    """One norm, applied to each stretch of `span` features."""

    def __init__(self, norm: nn.Module, span: int) -> None:
        super().__init__()
        self.norm, self.span = norm, span

    def forward(self, x: Tensor) -> Tensor:
        normed: Tensor = self.norm(x.unflatten(-1, (-1, self.span)))
        return normed.flatten(-2)
