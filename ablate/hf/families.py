"""Each family: how its config sets ablate's knobs, and which names its weights have."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ablate.hf import names
from ablate.hf.fields import Fields, refuse
from ablate.hf.reading import (
    Settings,
    activation,
    caps,
    decoder,
    layer_letters,
    llama_like,
    pattern,
    positions,
    sharing,
    with_experts,
    yarn_gain,
)

_QK_NORM = {"qk_norm": {"scope": "head"}}
# The fields of `attention=mamba2`, as each family spells them.
MAMBA2_FIELDS = {"expand": "expand", "heads": "num_heads", "state_dim": "state_size", "groups": "n_groups"}
MAMBA2_FIELDS |= {"conv_width": "conv_kernel", "conv_bias": "use_conv_bias"}
BAMBA_FIELDS = {"expand": "mamba_expand", "heads": "mamba_n_heads", "state_dim": "mamba_d_state"}
BAMBA_FIELDS |= {"groups": "mamba_n_groups", "conv_width": "mamba_d_conv", "conv_bias": "mamba_conv_bias"}


def _gpt2(c: Fields) -> Settings:
    act, hidden = activation(c, "activation_function", gated=False), c["n_inner"] or 4 * c["hidden_size"]
    settings = decoder(c, ffn_width=hidden, activation=act, norm="layernorm", eps=c["layer_norm_epsilon"], bias=True)
    scale = None if c["scale_attn_weights"] else 1.0
    return settings | {"position": {"kind": "learned"}, "attention": {"kind": "mha", "scale": scale}}


def _opt(c: Fields) -> Settings:
    c.require("word_embed_proj_dim", c["hidden_size"])
    act = activation(c, "activation_function", gated=False)
    norm = "layernorm" if c["layer_norm_elementwise_affine"] else "nonparametric"
    settings = decoder(c, ffn_width=c["ffn_dim"], activation=act, norm=norm, eps=1e-5, bias=c["enable_bias"])
    placement = "pre" if c["do_layer_norm_before"] else "post"
    return settings | {"position": {"kind": "learned"}, "norm_placement": {"kind": placement}}


def _gptj(c: Fields) -> Settings:
    act, hidden = activation(c, "activation_function", gated=False), c["n_inner"] or 4 * c["hidden_size"]
    eps, bias = c["layer_norm_epsilon"], ["ffn", "head"]
    settings = decoder(c, ffn_width=hidden, activation=act, norm="layernorm", eps=eps, bias=bias)
    c.require("scale_attn_weights", True, None)
    if not c["rotary_dim"] or c["rotary_dim"] % 2:
        refuse("rotary_dim", c["rotary_dim"], "it should be even")
    fraction = c["rotary_dim"] * c["num_attention_heads"] / c["hidden_size"]
    position = {"kind": "partial_rope", "fraction": fraction, "pairing": "adjacent"}
    return settings | {"position": position, "block": {"kind": "parallel"}}


def _gpt_neox(c: Fields) -> Settings:
    act, bias = activation(c, "hidden_act", gated=False), c["attention_bias"] or ["ffn"]
    hidden, eps = c["intermediate_size"], c["layer_norm_eps"]
    settings = decoder(c, ffn_width=hidden, activation=act, norm="layernorm", eps=eps, bias=bias)
    block = {"kind": "parallel", "shared_norm": False} if c["use_parallel_residual"] else {"kind": "serial"}
    return settings | {"position": positions(c, partial=True), "block": block}


def _bloom(c: Fields) -> Settings:
    hidden, act, eps = 4 * c["hidden_size"], {"kind": "gelu_tanh"}, c["layer_norm_epsilon"]
    settings = decoder(c, ffn_width=hidden, activation=act, norm="layernorm", eps=eps, bias=True, embedding_norm=True)
    return settings | {"position": {"kind": "alibi"}}


def _falcon(c: Fields) -> Settings:
    act, eps = activation(c, "activation", gated=False), c["layer_norm_epsilon"]
    settings = decoder(c, ffn_width=c["ffn_hidden_size"], activation=act, norm="layernorm", eps=eps, bias=c["bias"])
    new, multi_query, kv_heads = c["new_decoder_architecture"], c["multi_query"], c["num_kv_heads"]
    c.skip("num_key_value_heads")
    if new:
        c.require("parallel_attn", True)
    c.require("num_ln_in_parallel_attn", 1, None, 2 if new else 1)
    two_norms = new and c["num_ln_in_parallel_attn"] != 1
    block = {"kind": "parallel", "shared_norm": not two_norms} if c["parallel_attn"] else {"kind": "serial"}
    attention = sharing(c, kv_heads if new else 1 if multi_query else None)
    return settings | {"position": positions(c), "block": block, "attention": attention}


def _llama(c: Fields) -> Settings:
    return llama_like(c) | {"position": positions(c)}


def _mistral(c: Fields) -> Settings:
    return _llama(c) | {"pattern": pattern(c, "L" if c["sliding_window"] else "G")}


def _with_layer_types(c: Fields, settings: Settings) -> Settings:
    return settings | {"position": positions(c, layer_letters(c)), "pattern": pattern(c, layer_letters(c))}


def _qwen2(c: Fields) -> Settings:
    settings = _with_layer_types(c, llama_like(c))
    settings["model"]["bias"] = ["qkv"]
    return settings


def _qwen3(c: Fields) -> Settings:
    return _with_layer_types(c, llama_like(c)) | {"stability": _QK_NORM}


def _gemma(c: Fields, scale: float) -> Settings:
    c.require("hidden_act", None, c["hidden_activation"])
    c.require("use_bidirectional_attention", False, None, "vision")
    settings = _with_layer_types(c, llama_like(c, act="hidden_activation"))
    settings["model"]["scale_embeddings"], settings["attention"]["scale"] = True, scale
    return settings | {"norm_placement": {"kind": "double"}, "stability": caps(c)}


def _gemma2(c: Fields) -> Settings:
    return _gemma(c, c["query_pre_attn_scalar"] ** -0.5)


def _gemma3(c: Fields) -> Settings:
    if (cap := c["attn_logit_softcapping"]) is not None:
        refuse("attn_logit_softcapping", cap, "transformers ignores it in this family, so its meaning is in doubt")
    return _gemma2(c) | {"stability": caps(c) | _QK_NORM}


def _gemma4(c: Fields) -> Settings:
    c.require("hidden_size_per_layer_input", 0, None)
    c.skip("vocab_size_per_layer_input")
    for own in (c["per_layer_config"] or {}).values():
        for name, value in own.items():
            if value != c[name]:
                field = "global_head_dim" if name == "head_dim" else f"per_layer_config.{name}"
                refuse(field, value, f"all layers have one {name}, here {c[name]}")
    settings = _gemma(c, 1.0) | {"stability": caps(c) | _QK_NORM}
    settings["attention"]["v_norm"] = True
    return settings


def _olmo(c: Fields) -> Settings:
    return llama_like(c, norm="nonparametric", eps=1e-5) | {"position": positions(c)}


_OLMO2 = {"norm_placement": {"kind": "output"}, "stability": {"qk_norm": {"scope": "whole"}}}


def _cohere(c: Fields) -> Settings:
    settings = llama_like(c, norm="layernorm_no_bias", eps=c["layer_norm_eps"])
    settings["model"]["logit_scale"] = c["logit_scale"]
    tricks = {"qk_norm": {"scope": "each_head"}} if c.known("use_qk_norm") else {}
    return settings | {"position": positions(c, pairing="adjacent"), "block": {"kind": "parallel"}, "stability": tricks}


def _cohere2(c: Fields) -> Settings:
    return _without_positions(c, _cohere(c), layer_letters(c).replace("G", "g"))


def _nemotron(c: Fields) -> Settings:
    return llama_like(c, norm="layernorm", eps=c["norm_eps"], gated=False) | {"position": positions(c, partial=True)}


def _smollm3(c: Fields) -> Settings:
    if "L" in layer_letters(c):
        c.require("use_sliding_window", True)
    cases = zip(layer_letters(c), c["no_rope_layers"], strict=False)  # despite its name, 1 means with RoPE
    return _without_positions(c, _llama(c), "".join(letter if turns else letter.lower() for letter, turns in cases))


def _without_positions(c: Fields, settings: Settings, letters: str) -> Settings:
    if letters.islower():
        return settings | {"position": {"kind": "none"}, "pattern": pattern(c, letters.upper())}
    return settings | {"pattern": pattern(c, letters)}


def _deepseek_v3(c: Fields) -> Settings:
    c.require("num_key_value_heads", c["num_attention_heads"], None)
    c.skip("num_nextn_predict_layers", "moe_layer_freq")
    settings, stated = llama_like(c), c["rope_parameters"]
    settings["model"]["head_dim"] = c["qk_nope_head_dim"]
    attention = {"kind": "mla", "kv_rank": c["kv_lora_rank"], "q_rank": c["q_lora_rank"]}
    attention |= {"rope_dim": c["qk_rope_head_dim"], "value_dim": c["v_head_dim"], "scale": c["qk_head_dim"] ** -0.5}
    if stated.get("mscale_all_dim"):
        attention["scale"] *= yarn_gain(stated["factor"], stated["mscale_all_dim"]) ** 2
    position = positions(c, pairing="adjacent" if c["rope_interleave"] else "half")
    return _deepseek_experts(c, settings | {"attention": attention, "position": position})


def _deepseek_experts(c: Fields, settings: Settings) -> Settings:
    groups, active_groups = c["n_group"] or 1, c["topk_group"] or 1
    ffn = {"experts": c["n_routed_experts"], "width": c["moe_intermediate_size"], "shared": c["n_shared_experts"] or 0}
    ffn |= {"scoring": "sigmoid", "scale": c["routed_scaling_factor"], "renormalize": bool(c["norm_topk_prob"])}
    ffn |= {"bias_rate": 0.001} | ({"groups": groups, "active_groups": active_groups} if active_groups < groups else {})
    if layers := range(c["first_k_dense_replace"], c["num_hidden_layers"]):
        c.require("moe_layer_freq", 1, None)
        c.require("scoring_func", "sigmoid", None)
    return with_experts(c, settings, layers, ffn)


def _qwen3_next(c: Fields) -> Settings:
    kinds = c["layer_types"]
    c.skip("full_attention_interval")
    c.require("hidden_act", "silu")  # it is also the DeltaNet's
    ratio = next((n for n, kind in enumerate(kinds) if kind == "full_attention"), len(kinds))
    period = ["linear_attention"] * ratio + ["full_attention"]
    if ratio == len(kinds) or kinds != (period * len(kinds))[: len(kinds)]:
        refuse("layer_types", kinds, "it should repeat some linear_attention layers and then one of full_attention")
    sizes = {"key_heads": c["linear_num_key_heads"], "value_heads": c["linear_num_value_heads"]}
    sizes |= {"key_dim": c["linear_key_head_dim"], "value_dim": c["linear_value_head_dim"]}
    hybrid = {"kind": "hybrid_deltanet", "ratio": ratio, "conv_width": c["linear_conv_kernel_dim"], **sizes}
    settings = llama_like(c) | {"position": positions(c, partial=True), "stability": _QK_NORM}
    settings["attention"]["gate"] = True
    shared_width = c["shared_expert_intermediate_size"]
    shared = {"shared": 1, "shared_width": shared_width, "shared_gate": True} if shared_width else {}
    return _qwen_experts(c, settings | {"pattern": hybrid if ratio else {"kind": "full"}}, shared)


def _qwen_experts(c: Fields, settings: Settings, shared: Settings) -> Settings:
    dense, step = c["mlp_only_layers"], c["decoder_sparse_step"]
    layers = [n for n in range(c["num_hidden_layers"]) if c["num_experts"] and n not in dense and not (n + 1) % step]
    ffn = {"experts": c["num_experts"], "width": c["moe_intermediate_size"], "renormalize": bool(c["norm_topk_prob"])}
    return with_experts(c, settings, layers, ffn | shared)


def _qwen3_moe(c: Fields) -> Settings:
    return _qwen_experts(c, _mistral(c) | {"stability": _QK_NORM}, {})


def _experts_everywhere(c: Fields, settings: Settings, renormalize: bool) -> Settings:
    ffn = {"experts": c["num_experts"], "width": c["intermediate_size"], "renormalize": renormalize}
    return with_experts(c, settings, range(c["num_hidden_layers"]), ffn)


def _mixtral(c: Fields) -> Settings:
    c.skip("router_jitter_noise")  # which only training feels
    return _experts_everywhere(c, _mistral(c), renormalize=True)


def _olmoe(c: Fields) -> Settings:
    return _experts_everywhere(c, _llama(c) | {"stability": _OLMO2["stability"]}, bool(c["norm_topk_prob"]))


def _gpt_oss(c: Fields) -> Settings:
    c.skip("initial_context_length")
    c.require("experts_per_token", c["num_experts_per_tok"], None)
    settings = _with_layer_types(c, llama_like(c))
    settings["attention"]["sinks"] = True
    settings["model"]["bias"] = c["attention_bias"] or ["ffn"]
    settings["activation"] = {"kind": "clamped_swiglu", "alpha": c["swiglu_alpha"], "limit": c["swiglu_limit"]}
    return _experts_everywhere(c, settings, renormalize=True)


def _mamba_mixer(c: Fields, spelling: Mapping[str, str]) -> Settings:
    c.require("hidden_act", "silu", "swish")
    if list(c["time_step_limit"] or [0, math.inf]) != [0, math.inf]:
        refuse("time_step_limit", c["time_step_limit"], "the step is never clamped")
    return {"kind": "mamba2"} | {ours: c[theirs] for ours, theirs in spelling.items()}


def _mamba2(c: Fields) -> Settings:
    c.skip("head_dim", "chunk_size", "residual_in_fp32", "rescale_prenorm_residual", "norm_before_gate")
    c.skip(*(f"time_step_{name}" for name in ("rank", "min", "max", "floor", "scale", "init_scheme")))
    c.require("rms_norm", True, None)
    settings = decoder(c, ffn_width=1, activation={"kind": "swiglu"}, norm="rmsnorm", eps=c["layer_norm_epsilon"])
    settings["model"] |= {"n_heads": 1, "ffn_ratio": 4.0}
    return settings | {"attention": _mamba_mixer(c, MAMBA2_FIELDS), "ffn": {"kind": "none"}}


def _bamba(c: Fields) -> Settings:
    c.skip("mamba_d_head", "mamba_chunk_size", "num_logits_to_keep", "z_loss_coefficient")
    c.require("attn_rotary_emb", c["hidden_size"] // c["num_attention_heads"] // 2, None)
    settings = llama_like(c) | {"position": positions(c, partial=True)}
    mixer, attending = _mamba_mixer(c, BAMBA_FIELDS), c["attn_layer_indices"] or []
    layers = [n for n in range(c["num_hidden_layers"]) if n not in attending]
    if len(layers) == c["num_hidden_layers"]:
        settings["model"]["bias"] = ["ffn"] if c["mlp_bias"] else False
        return settings | {"attention": mixer, "position": {"kind": "none"}}
    return settings | {"pattern": {"kind": "hybrid", "mixer": mixer, "mixer_layers": layers}} if layers else settings


@dataclass(frozen=True)
class Family:
    """`outer` and `inner` map ablate's modules to the family's, outside the layers and within one.

    Modules that map to one name are fused in it, in the order given. `NAME/MODULE` interleaves them in as many
    groups as that module has heads. `A|B` are alternatives.
    """

    read: Callable[[Fields], Settings]
    outer: Mapping[str, str]
    inner: Mapping[str, str]
    recurrent: Mapping[str, str] = field(default_factory=dict)  # the mixer's, in a layer that does not attend
    gains_from_one: bool = False  # a norm multiplies by 1 + weight
    transposed: bool = False
    interleaved_experts: bool = False  # their matrices are transposed, and the gate's columns alternate with up's
    unused_positions: int = 0  # rows at the start of the position table


# An export takes the first family that fits, so the most widely supported come first.
FAMILIES = {
    "llama": Family(_llama, names.OUTER, names.LLAMA),
    "mistral": Family(_mistral, names.OUTER, names.LLAMA),
    "qwen2": Family(_qwen2, names.OUTER, names.LLAMA),
    "qwen3": Family(_qwen3, names.OUTER, names.LLAMA),
    "gpt2": Family(_gpt2, names.GPT_OUTER, names.GPT2, transposed=True),
    "opt": Family(_opt, names.OPT_OUTER, names.OPT, unused_positions=2),
    "gptj": Family(_gptj, names.GPT_OUTER, names.GPTJ),
    "gpt_neox": Family(_gpt_neox, names.NEOX_OUTER, names.NEOX),
    "bloom": Family(_bloom, names.BLOOM_OUTER, names.BLOOM),
    "falcon": Family(_falcon, names.BLOOM_OUTER, names.FALCON),
    "gemma2": Family(_gemma2, names.OUTER, names.GEMMA, gains_from_one=True),
    "gemma3_text": Family(_gemma3, names.OUTER, names.GEMMA, gains_from_one=True),
    "gemma4_text": Family(_gemma4, names.OUTER, names.GEMMA),
    "olmo": Family(_olmo, names.OUTER, names.LLAMA),
    "olmo2": Family(lambda c: _llama(c) | _OLMO2, names.OUTER, names.GEMMA),
    "olmo3": Family(lambda c: _with_layer_types(c, llama_like(c)) | _OLMO2, names.OUTER, names.GEMMA),
    "cohere": Family(_cohere, names.OUTER, names.LLAMA),
    "cohere2": Family(_cohere2, names.OUTER, names.LLAMA),
    "nemotron": Family(_nemotron, names.OUTER, names.LLAMA, gains_from_one=True),
    "smollm3": Family(_smollm3, names.OUTER, names.LLAMA),
    "mixtral": Family(_mixtral, names.OUTER, names.MIXTRAL),
    "qwen3_moe": Family(_qwen3_moe, names.OUTER, names.MIXTRAL),
    "olmoe": Family(_olmoe, names.OUTER, names.MIXTRAL),
    "gpt_oss": Family(_gpt_oss, names.OUTER, names.GPT_OSS, interleaved_experts=True),
    "deepseek_v3": Family(_deepseek_v3, names.OUTER, names.DEEPSEEK),
    "qwen3_next": Family(_qwen3_next, names.OUTER, names.QWEN3_NEXT, names.DELTANET, gains_from_one=True),
    "mamba2": Family(_mamba2, names.MAMBA_OUTER, {"mixer_input": "norm"}, names.mamba("mixer")),
    "bamba": Family(_bamba, names.BAMBA_OUTER, names.BAMBA, names.mamba("mamba")),
}
