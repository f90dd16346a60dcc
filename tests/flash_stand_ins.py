"""flash-attn 2, 3 and 4 in plain torch, with their real argument orders, defaults and return values.

A window (left, right) includes both of its ends. Scores are scaled, capped, given ALiBi and then masked.
"""

import inspect
import itertools
from types import SimpleNamespace

import torch

_SIGNATURES = {
    "flash_attn": (
        "dropout_p=0.0 softmax_scale causal=False window_size=-1 softcap=0.0 alibi_slopes deterministic=False",
        "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
    ),
    "flash_attn_interface": (
        "softmax_scale causal=False qv q_descale k_descale v_descale window_size=-1 attention_chunk softcap=0.0",
        "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k",
    ),
    "flash_attn.cute": (
        "qv gather_kv_indices softmax_scale causal=False window_size learnable_sink softcap=0.0 num_splits",
        "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
    ),
}
_DEFAULTS = {"": None, "0.0": 0.0, "False": False, "-1": (-1, -1)}


def _attend(q, k, v, given):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bthk,bshk->bhts", q, k) * given["softmax_scale"]
    if given["softcap"]:
        scores = given["softcap"] * torch.tanh(scores / given["softcap"])
    behind = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    if given.get("alibi_slopes") is not None:
        assert (given["alibi_slopes"].dtype, given["alibi_slopes"].shape) == (torch.float32, (q.shape[2],))
        scores = scores - given["alibi_slopes"][:, None, None] * behind.abs()
    left = given["window_size"][0]
    hidden = (given["causal"] & (behind < 0)) | (behind > (left if left is not None and left >= 0 else q.shape[1]))
    return torch.einsum("bhts,bshk->bthk", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def _function(names, with_lse):
    fields = [name.partition("=") for name in f"q k v {names}".split()]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind, default=_DEFAULTS[it]) for name, _, it in fields])

    def call(*arguments, **keywords):
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        given, (q, k, v) = bound.arguments, bound.args[:3]
        if "cu_seqlens_q" in given:
            bounds = given["cu_seqlens_q"]
            assert (bounds.dtype, bounds[0], bounds[-1]) == (torch.int32, 0, len(q))
            assert bounds.diff().max() <= given["max_seqlen_q"]
            spans = itertools.pairwise(bounds.tolist())
            out = torch.cat([_attend(q[None, a:b], k[None, a:b], v[None, a:b], given)[0] for a, b in spans])
        else:
            out = _attend(q, k, v, given)
        return (out, None) if with_lse else out

    return call


MODULES = {
    name: SimpleNamespace(
        flash_attn_func=_function(common, name.endswith("cute")),
        flash_attn_varlen_func=_function(f"{packed} {common}", name.endswith("cute")),
    )
    for name, (common, packed) in _SIGNATURES.items()
}
