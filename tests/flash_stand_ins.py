"""flash-attn 2, 3 and 4 in plain torch, with their real argument orders, defaults and return values.

As in the real packages, each is an autograd function around an operator that the compiler cannot look into.
A window (left, right) includes both of its ends. Scores are scaled, capped, given ALiBi and then masked.
"""

import functools
import itertools
import sys
from types import SimpleNamespace

import torch
from torch import Tensor

from ablate.model.kernels import flash as flash_packages

MODULE_NAMES = {2: "flash_attn", 3: "flash_attn_interface", 4: "flash_attn.cute"}


def _attend(q, k, v, slopes, scale, causal, left, cap):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bthk,bshk->bhts", q, k) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    behind = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    if slopes is not None:
        assert (slopes.dtype, slopes.shape) == (torch.float32, (q.shape[2],))
        scores = scores - slopes[:, None, None] * behind.abs()
    hidden = (causal & (behind < 0)) | (behind > (left if left >= 0 else q.shape[1]))
    return torch.einsum("bhts,bshk->bthk", scores.masked_fill(hidden, -torch.inf).softmax(-1).type_as(v), v)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, slopes: Tensor | None,
    scale: float, causal: bool, left: int, cap: float, longest: int,
) -> Tensor:  # fmt: skip
    if q.is_cuda:  # the null GPU
        return q.new_empty(q.shape)
    if bounds is None:
        return _attend(q, k, v, slopes, scale, causal, left, cap).contiguous()
    assert (bounds.dtype, bounds[0], bounds[-1]) == (torch.int32, 0, len(q))
    assert bounds.diff().max() <= longest
    spans = [slice(*span) for span in itertools.pairwise(bounds.tolist())]
    return torch.cat([_attend(q[None, s], k[None, s], v[None, s], slopes, scale, causal, left, cap)[0] for s in spans])


def _backward(
    upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, slopes: Tensor | None,
    scale: float, causal: bool, left: int, cap: float, longest: int,
) -> list[Tensor]:  # fmt: skip
    if q.is_cuda:
        return [x.new_empty(x.shape) for x in (q, k, v)]
    pull_back = torch.func.vjp(lambda *qkv: _forward(*qkv, bounds, slopes, scale, causal, left, cap, longest), q, k, v)[
        1
    ]
    return [gradient.contiguous() for gradient in pull_back(upstream)]


@functools.cache
def _operators(namespace):
    forward = torch.library.custom_op(f"{namespace}::_flash_attn_forward", _forward, mutates_args=())
    backward = torch.library.custom_op(f"{namespace}::_flash_attn_backward", _backward, mutates_args=())
    forward.register_fake(lambda q, *rest: q.new_empty(q.shape))
    backward.register_fake(lambda upstream, *rest: [x.new_empty(x.shape) for x in rest[:3]])
    return forward, backward


def _function(forward, backward, backward_ignores_window):
    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, bounds_q, bounds_k, slopes, scale, causal, left, cap, longest):
            ctx.save_for_backward(q, k, v, bounds_q, slopes)
            ctx.settings = scale, causal, -1 if backward_ignores_window else left, cap, longest
            return forward(q, k, v, bounds_k, slopes, scale, causal, left, cap, longest)

        @staticmethod
        def backward(ctx, upstream):
            return *backward(upstream, *ctx.saved_tensors, *ctx.settings), *[None] * 8

    def attend(q, k, v, scale, causal, window, cap, slopes=None, bounds_q=None, bounds_k=None, longest=0):
        left = -1 if window[0] is None else window[0]
        return Attend.apply(q, k, v, bounds_q, bounds_k, slopes, scale, causal, left, cap, longest)

    return attend


# fmt: off
def _version_2(attend):
    def whole(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
              alibi_slopes=None):
        return attend(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes)

    def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
               causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
        return attend(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, cu_seqlens_q, cu_seqlens_k,
                      max_seqlen_q)

    return whole, packed


def _version_3(attend):
    def whole(q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
              window_size=(-1, -1), attention_chunk=0, softcap=0.0):
        return attend(q, k, v, softmax_scale, causal, window_size, softcap)

    def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
               softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        return attend(q, k, v, softmax_scale, causal, window_size, softcap, None, cu_seqlens_q, cu_seqlens_k,
                      max_seqlen_q)

    return whole, packed


def _version_4(attend):
    def whole(q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, window_size=(None, None),
              learnable_sink=None, softcap=0.0):
        return attend(q, k, v, softmax_scale, causal, window_size, softcap), None

    def packed(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
               softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0):
        return attend(q, k, v, softmax_scale, causal, window_size, softcap, None, cu_seqlens_q, cu_seqlens_k,
                      max_seqlen_q), None

    return whole, packed
# fmt: on


def module(version, *, is_old=False, backward_ignores_window=False):
    """Version 4 and an old build of version 3 have no operator that the compiler can use."""
    if version == 4 or is_old:
        operators = torch.compiler.disable(_forward), torch.compiler.disable(_backward)
    else:
        operators = _operators({2: "flash_attn", 3: "flash_attn_3"}[version])
    wrap = {2: _version_2, 3: _version_3, 4: _version_4}[version]
    whole, packed = wrap(_function(*operators, backward_ignores_window))
    return SimpleNamespace(flash_attn_func=whole, flash_attn_varlen_func=packed)


def install(monkeypatch, *versions, **faults):
    for version in versions:
        monkeypatch.setitem(sys.modules, MODULE_NAMES[version], module(version, **faults))
    if 4 in versions:
        monkeypatch.setattr(flash_packages, "release_of", {"flash-attn-4": "4.0.0"}.get)
