"""Softmax attention. MHA, GQA and MQA are one module with a different number of key-value heads.

Shapes: B batch, T positions, S cached positions, H heads (fewer for keys and values), K head width.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, field_validator
from torch import Tensor, nn

from ablate.errors import UsageError
from ablate.model.frame import Cache, Frame
from ablate.model.kernels.base import Scoring
from ablate.model.kernels.choice import KERNELS, KernelChoice
from ablate.model.layer import Layer, Mixer, ProjectingBranch
from ablate.model.parameters import Linear, Role, Table
from ablate.model.shape import Shape, nearest_divisor


class Attention(Mixer):
    """softmax(q k^T * scale) v.

    `sinks` adds a trained score to each head's softmax, for a key with no value (gpt-oss, OpenAI 2025).
    `gate` multiplies the heads' output by a sigmoid of the input (Qiu et al. 2025).
    """

    scale: float | None = Field(default=None, gt=0)
    sinks: bool = False
    gate: bool = False
    dropout: float = Field(default=0.0, ge=0, lt=1)
    kernel: KernelChoice = "auto"

    def widths(self, shape: Shape) -> tuple[int, int]:
        """The width of a head's key, and that of its value."""
        return shape.head_width, shape.head_width

    def scoring(self, layer: Layer) -> Scoring:
        key_width, value_width = self.widths(layer.shape)
        capped = layer.stability.attn_softcap
        bias: Literal["linear", "any"] | None = None
        if "score_bias" in layer.position_hooks:
            bias = "linear" if layer.position.linear_bias else "any"
        return Scoring(
            head_dim=max(key_width, value_width),
            scale=(self.scale or key_width**-0.5) * layer.multipliers.scores,
            mask=layer.mask,
            cap=capped.cap if capped else None,
            bias=bias,
            documents=layer.shape.mask_documents,
            dropout=self.dropout,
            sinks=layer.shape.n_heads if self.sinks else 0,
        )


class SharedHeads(Attention):
    """With `share_kv`, that many layers in a row use the first one's keys and values (Brandon et al. 2024)."""

    v_norm: bool = False  # RMSNorm with no gain on each value, as in Gemma 4
    value_residual: bool = False
    value_embeddings: bool = False
    share_kv: int = Field(default=1, ge=1, le=4096)

    @field_validator("share_kv", mode="before")
    @classmethod
    def _true_is_pairs(cls, value: object) -> object:
        if isinstance(value, bool):
            return 2 if value else 1
        return value

    def build_qkv_hook(self, layer: Layer) -> nn.Module | None:
        """A module whose `forward(q, k, v, frame)` gives all three back, after QK-norm and before the rotation."""
        return None

    def alike_before(self, layer: Layer) -> list[Layer]:
        """The earlier layers whose keys this one could use: they have its mask and its positions."""
        signature = layer.mixer, layer.mask, layer.position
        return [other for other in layer.earlier() if (other.mixer, other.mask, other.position) == signature]

    def has_own_values(self, layer: Layer) -> bool:
        return self.share_kv == 1 or len(self.alike_before(layer)) % self.share_kv == 0

    def check_all(self, layers: Sequence[Layer]) -> None:
        owners = sum(map(self.has_own_values, layers))
        if self.share_kv > 1 and owners == len(layers):
            raise ValueError("attention.share_kv needs two layers with the same attention, mask and positions.")
        for name in ("value_residual", "value_embeddings"):
            if getattr(self, name) and owners < 2:
                raise ValueError(f"attention.{name}=true needs two attention layers with values of their own.")

    @abstractmethod
    def count_kv_heads(self, shape: Shape) -> int: ...

    def scoring(self, layer: Layer) -> Scoring:
        return replace(super().scoring(layer), grouped=self.count_kv_heads(layer.shape) < layer.shape.n_heads)

    def build(self, layer: Layer) -> nn.Module:
        return SelfAttention(self, layer) if self.has_own_values(layer) else _BorrowingAttention(self, layer)


class MultiHead(SharedHeads, kind="mha", static=True):
    """A key-value head for each query head. Vaswani et al. 2017."""

    def count_kv_heads(self, shape: Shape) -> int:
        return shape.n_heads


class GroupedQuery(SharedHeads, kind="gqa", static=True):
    """Query head h uses key-value head h // (heads / kv_heads). Ainslie et al. 2023."""

    kv_heads: int = Field(ge=1)

    def check(self, layer: Layer) -> None:
        if (heads := layer.shape.n_heads) % self.kv_heads:
            raise ValueError(
                f"attention.kv_heads={self.kv_heads} does not divide model.n_heads={heads}. "
                f"The nearest that does is {nearest_divisor(heads, self.kv_heads)}."
            )

    def count_kv_heads(self, shape: Shape) -> int:
        return self.kv_heads


class MultiQuery(SharedHeads, kind="mqa", static=True):
    """One key-value head for all query heads. Shazeer 2019."""

    def count_kv_heads(self, shape: Shape) -> int:
        return 1


class Attending(ProjectingBranch):
    """What every softmax attention has: the kernel, a cache of the keys that the mask shows, and the way out."""

    caches = True

    def __init__(self, spec: Attention, layer: Layer) -> None:
        super().__init__()
        shape = layer.shape
        key_width, value_width = spec.widths(shape)
        self.flops_per_key = 2 * shape.n_heads * (key_width + value_width)
        mixed = shape.n_heads * value_width
        self.kernel = KERNELS[layer.kernel](spec.scoring(layer))
        self.gate = Linear(shape.d_model, mixed, bias=shape.has_bias("qkv")) if spec.gate else None
        self.out = Linear(mixed, shape.d_model, bias=shape.has_bias("attn_out"), role=Role.RESIDUAL)

    @abstractmethod
    def inputs(self) -> list[Linear]: ...

    @abstractmethod
    def mix(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        """From the projections of `inputs`, each head's output."""

    def projections(self) -> list[Linear]:
        return self.inputs() if self.gate is None else [*self.inputs(), self.gate]

    def finish(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        if self.gate is None:
            mixed = self.mix(projected, frame).flatten(-2)
        else:
            *inputs, gate = projected
            mixed = self.mix(inputs, frame).flatten(-2) * gate.sigmoid()
        update: Tensor = self.out(mixed)
        return update

    def attend(self, q: Tensor, k: Tensor, v: Tensor, frame: Frame) -> Tensor:
        if frame.cache is not None and frame.cache.position:
            return self.attend_cached(self.kernel.scores(q, k), v, frame, frame.cache.position)
        mixed: Tensor = self.kernel(q, k, v, frame.scheme.score_bias(k.shape[1], k.device), frame.packed)
        return mixed

    def attend_cached(self, scores_BHTS: Tensor, v: Tensor, frame: Frame, position: int) -> Tensor:
        """One query, from its scores over the keys that `remember` returned."""
        heads = scores_BHTS.shape[1]
        slots = v.shape[1]
        key_S = position - (position - torch.arange(slots, device=v.device)) % slots
        bias = frame.scheme.score_bias(position + 1, v.device)
        offsets = self.kernel.score_offsets(frame.positions[:, None], key_S, heads, bias, frame.documents)
        return self.kernel.weighted_values(scores_BHTS, v, offsets)

    def remember(self, cache: Cache, *new_BTHK: Tensor) -> list[Tensor]:
        """Write to rings that hold as many keys as the mask can show, and return their filled part."""
        slots = self.kernel.scoring.mask.keys_cached(cache.capacity)
        stop = cache.position + new_BTHK[0].shape[1]
        if self not in cache:  # with each head's keys together, as the products read them
            cache[self] = tuple(x.new_zeros(len(x), x.shape[2], slots, x.shape[3]).transpose(1, 2) for x in new_BTHK)
        kept = torch.arange(max(cache.position, stop - slots), stop, device=new_BTHK[0].device)
        for ring, new in zip(cache[self], new_BTHK, strict=True):
            ring[:, kept % slots] = new[:, -len(kept) :]
        return [ring[:, :stop] for ring in cache[self]]

    def forward_flops(self, seq_len: int) -> float:
        return super().forward_flops(seq_len) + self.flops_per_key * self.kernel.scoring.mask.mean_keys(seq_len)


class SelfAttention(Attending):
    def __init__(self, spec: SharedHeads, layer: Layer) -> None:
        super().__init__(spec, layer)
        shape = layer.shape
        self.head_dim = layer.shape.head_width
        q_width = shape.n_heads * self.head_dim
        self.kv_width = spec.count_kv_heads(shape) * self.head_dim
        self.q = Linear(shape.d_model, q_width, bias=shape.has_bias("qkv"))
        self.k = Linear(shape.d_model, self.kv_width, bias=shape.has_bias("qkv"))
        self.v = Linear(shape.d_model, self.kv_width, bias=shape.has_bias("qkv"))
        self.q_norm = layer.build_qk_norm(shape.n_heads, self.head_dim)
        self.k_norm = layer.build_qk_norm(spec.count_kv_heads(shape), self.head_dim)
        self.hooks = _hooks(spec, layer, self.kv_width)
        self.lends_as = _name_of_lent(spec, layer) if spec.share_kv > 1 else None
        if shape.has_canon("B"):
            self.add_canons(self.inputs())
        self.v_norm = _ValueNorm(getattr(layer.norm, "eps", 1e-6)) if spec.v_norm else nn.Identity()

    def inputs(self) -> list[Linear]:
        return [self.q, self.k, self.v]

    def mix(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        q, k, v = projected
        q_BTHK, k_BTHK, v_BTHK = (x.unflatten(-1, (-1, self.head_dim)) for x in (self.q_norm(q), self.k_norm(k), v))
        v_BTHK = self.v_norm(v_BTHK)
        for hook in self.hooks.values():
            q_BTHK, k_BTHK, v_BTHK = hook(q_BTHK, k_BTHK, v_BTHK, frame)
        q_BTHK, k_BTHK = frame.scheme.rotate(q_BTHK, k_BTHK, frame.positions)
        if frame.cache is not None:
            remembered = self.remember(frame.cache, k_BTHK, v_BTHK)
            if frame.cache.position:
                k_BTHK, v_BTHK = remembered
        if self.lends_as is not None:
            frame.shared[self.lends_as] = [k_BTHK, v_BTHK]
        return self.attend(q_BTHK, k_BTHK, v_BTHK, frame)

    def cache_bytes(self, seq_len: int) -> int:
        return 2 * 2 * self.kv_width * self.kernel.scoring.mask.keys_cached(seq_len)


class _BorrowingAttention(Attending):
    """A layer that has only queries, and attends to an earlier layer's keys and values."""

    def __init__(self, spec: SharedHeads, layer: Layer) -> None:
        super().__init__(spec, layer)
        if spec.build_qkv_hook(layer) is not None:
            raise UsageError(f"attention.share_kv leaves layer {layer.index} no keys and values of its own to hook.")
        shape = layer.shape
        self.head_dim = layer.shape.head_width
        self.q = Linear(shape.d_model, shape.n_heads * self.head_dim, bias=shape.has_bias("qkv"))
        self.q_norm = layer.build_qk_norm(shape.n_heads, self.head_dim)
        self.borrows = _name_of_lent(spec, layer)
        if shape.has_canon("B"):
            self.add_canons(self.inputs())

    def inputs(self) -> list[Linear]:
        return [self.q]

    def mix(self, projected: Sequence[Tensor], frame: Frame) -> Tensor:
        (q,) = projected
        q_BTHK = self.q_norm(q).unflatten(-1, (-1, self.head_dim))
        k, v = frame.shared[self.borrows]
        q_BTHK, _ = frame.scheme.rotate(q_BTHK, q_BTHK[:, :, : k.shape[2]], frame.positions)
        return self.attend(q_BTHK, k, v, frame)


def _name_of_lent(spec: SharedHeads, layer: Layer) -> str:
    """The same for all layers that are alike, so that they compile once."""
    first = min(alike.index for alike in [layer, *spec.alike_before(layer)])
    return f"attention/keys_and_values_{first}"


def _hooks(spec: SharedHeads, layer: Layer, kv_width: int) -> nn.ModuleDict:
    hooks = nn.ModuleDict()
    if spec.value_residual or spec.value_embeddings:
        owners_before = sum(other.mixer == layer.mixer and spec.has_own_values(other) for other in layer.earlier())
        if spec.value_residual:
            hooks["value_residual"] = ValueResidual(is_first=owners_before == 0)
        if spec.value_embeddings and owners_before % 2:
            hooks["value_embedding"] = ValueEmbedding(layer.vocab_size, kv_width, layer.shape.head_width)
    if (plugins_hook := spec.build_qkv_hook(layer)) is not None:
        hooks["own"] = plugins_hook
    return hooks


class _ValueNorm(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).type_as(x)


class ValueResidual(nn.Module):
    """v = (1 - share) v + share v1, with the first layer's values v1. The share starts at 1/2. Zhou et al. 2024."""

    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self.share = None if is_first else nn.Parameter(torch.full((1,), 0.5))

    def forward(self, q: Tensor, k: Tensor, v_BTHK: Tensor, frame: Frame) -> tuple[Tensor, Tensor, Tensor]:
        if self.share is None:
            frame.shared["attention/first_values"] = v_BTHK
            return q, k, v_BTHK
        self.metrics = {"first_values_share": self.share.clone()}
        first_BTHK = frame.shared["attention/first_values"]
        return q, k, (v_BTHK + self.share * (first_BTHK - v_BTHK)).type_as(v_BTHK)


class ValueEmbedding(nn.Module):
    """v = v + gate * table[token], with a trained gate for each head, which starts at 1. modded-nanogpt."""

    def __init__(self, vocab_size: int, width: int, head_width: int) -> None:
        super().__init__()
        self.table = Table(vocab_size, width, Role.TOKENS)
        self.gate = nn.Parameter(torch.ones(width // head_width))

    def forward(self, q: Tensor, k: Tensor, v_BTHK: Tensor, frame: Frame) -> tuple[Tensor, Tensor, Tensor]:
        embedded_BTHK = self.table(frame.tokens).view_as(v_BTHK)
        return q, k, (v_BTHK + self.gate[:, None] * embedded_BTHK).type_as(v_BTHK)
