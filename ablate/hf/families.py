"""Each family: how its config sets ablate's knobs, and what it calls each weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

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
    yarn_gain,
)

_QK_NORM = {"qk_norm": {"scope": "head"}}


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
    if c["first_k_dense_replace"] < c["num_hidden_layers"]:
        refuse("first_k_dense_replace", c["first_k_dense_replace"], "the layers from there on have experts")
    c.require("num_key_value_heads", c["num_attention_heads"], None)
    c.skip("moe_intermediate_size", "n_shared_experts", "n_routed_experts", "routed_scaling_factor", "n_group")
    c.skip("topk_group", "num_experts_per_tok", "norm_topk_prob", "num_nextn_predict_layers", "moe_layer_freq")
    settings, stated = llama_like(c), c["rope_parameters"]
    settings["model"]["head_dim"] = c["qk_nope_head_dim"]
    attention = {"kind": "mla", "kv_rank": c["kv_lora_rank"], "q_rank": c["q_lora_rank"]}
    attention |= {"rope_dim": c["qk_rope_head_dim"], "value_dim": c["v_head_dim"], "scale": c["qk_head_dim"] ** -0.5}
    if stated.get("mscale_all_dim"):
        attention["scale"] *= yarn_gain(stated["factor"], stated["mscale_all_dim"]) ** 2
    position = positions(c, pairing="adjacent" if c["rope_interleave"] else "half")
    return settings | {"attention": attention, "position": position}


def _qwen3_next(c: Fields) -> Settings:
    kinds, dense = c["layer_types"], c["mlp_only_layers"]
    if c["num_experts"] and any(n not in dense and not (n + 1) % c["decoder_sparse_step"] for n in range(len(kinds))):
        refuse("num_experts", c["num_experts"], "every layer must be in mlp_only_layers")
    c.skip("decoder_sparse_step", "moe_intermediate_size", "shared_expert_intermediate_size", "num_experts_per_tok")
    c.skip("norm_topk_prob", "router_aux_loss_coef", "full_attention_interval")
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
    return settings | {"pattern": hybrid if ratio else {"kind": "full"}}


@dataclass(frozen=True)
class Family:
    """`outer` and `inner` map ablate's modules to the family's, outside the layers and within one.

    Modules that map to one name are fused in it, in the order given. `NAME/MODULE` interleaves them in as many
    groups as that module has heads. `A|B` are alternatives.
    """

    read: Callable[[Fields], Settings]
    outer: Mapping[str, str]
    inner: Mapping[str, str]
    gains_from_one: bool = False  # a norm multiplies by 1 + weight
    transposed: bool = False
    unused_positions: int = 0  # rows at the start of the position table


def _fused(name: str, *parts: str) -> dict[str, str]:
    return {f"mixer.{part}": name for part in parts}


_OUTER = {"embedding": "embed_tokens", "blocks": "layers", "final_norm": "norm"}
_GPT_OUTER = {"embedding": "wte", "schemes.0.table": "wpe", "blocks": "h", "final_norm": "ln_f"}
_BLOOM_OUTER = _GPT_OUTER | {"embedding": "word_embeddings", "embedding_norm": "word_embeddings_layernorm"}
_OPT_OUTER = _OUTER | {"schemes.0.table": "embed_positions", "final_norm": "final_layer_norm"}
_NEOX_OUTER = _OUTER | {"embedding": "embed_in", "final_norm": "final_layer_norm"}
_LLAMA = {
    **{f"mixer.{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"mixer.{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "mixer.out": "self_attn.o_proj",
    "mixer_input": "input_layernorm",
    "ffn_input": "post_attention_layernorm",
}
_GEMMA = _LLAMA | {"mixer_output": "post_attention_layernorm", "ffn_input": "pre_feedforward_layernorm"}
_GEMMA["ffn_output"] = "post_feedforward_layernorm"
_GPT2 = {**_fused("attn.c_attn", *"qkv"), "mixer.out": "attn.c_proj", "ffn.up": "mlp.c_fc", "ffn.down": "mlp.c_proj"}
_GPT2 |= {"mixer_input": "ln_1", "ffn_input": "ln_2"}
_GPTJ = {f"mixer.{part}": f"attn.{part}_proj" for part in ("q", "k", "v", "out")}
_GPTJ |= {"ffn.up": "mlp.fc_in", "ffn.down": "mlp.fc_out", "mixer_input": "ln_1"}
_OPT = _LLAMA | {"mixer.out": "self_attn.out_proj", "ffn.up": "fc1", "ffn.down": "fc2"}
_OPT |= dict.fromkeys(["mixer_input", "mixer_stream"], "self_attn_layer_norm")
_OPT |= dict.fromkeys(["ffn_input", "ffn_stream"], "final_layer_norm")
_BLOOM = _LLAMA | _fused("self_attention.query_key_value/k", *"qkv") | {"mixer.out": "self_attention.dense"}
_BLOOM |= {"ffn.up": "mlp.dense_h_to_4h", "ffn.down": "mlp.dense_4h_to_h"}
_NEOX = {ours: theirs.replace("self_attention", "attention") for ours, theirs in _BLOOM.items()}
_FALCON = _BLOOM | {"mixer_input": "input_layernorm|ln_attn", "ffn_input": "post_attention_layernorm|ln_mlp"}
_DEEPSEEK = _LLAMA | {"mixer.q": "self_attn.q_proj|self_attn.q_b_proj", "mixer.q_down": "self_attn.q_a_proj"}
_DEEPSEEK |= {"mixer.q_norm": "self_attn.q_a_layernorm", "mixer.kv_norm": "self_attn.kv_a_layernorm"}
_DEEPSEEK |= _fused("self_attn.kv_a_proj_with_mqa", "kv_down", "k_shared")
_DEEPSEEK |= _fused("self_attn.kv_b_proj/k_up", "k_up", "v_up")
_QWEN3_NEXT = _LLAMA | _fused("self_attn.q_proj/q", "q", "gate")
DELTANET = _fused("linear_attn.in_proj_qkvz/k", "q", "k", "v", "gate")
DELTANET |= _fused("linear_attn.in_proj_ba/k", "rate", "decay")
DELTANET |= {"mixer.conv": "linear_attn.conv1d.weight", "mixer.log_decay": "linear_attn.A_log"}
DELTANET |= {"mixer.decay_bias": "linear_attn.dt_bias", "mixer.norm": "linear_attn.norm"}
DELTANET |= {"mixer.out": "linear_attn.out_proj"}

# An export takes the first family that fits, so the most widely supported come first.
FAMILIES = {
    "llama": Family(_llama, _OUTER, _LLAMA),
    "mistral": Family(_mistral, _OUTER, _LLAMA),
    "qwen2": Family(_qwen2, _OUTER, _LLAMA),
    "qwen3": Family(_qwen3, _OUTER, _LLAMA),
    "gpt2": Family(_gpt2, _GPT_OUTER, _GPT2, transposed=True),
    "opt": Family(_opt, _OPT_OUTER, _OPT, unused_positions=2),
    "gptj": Family(_gptj, _GPT_OUTER, _GPTJ),
    "gpt_neox": Family(_gpt_neox, _NEOX_OUTER, _NEOX),
    "bloom": Family(_bloom, _BLOOM_OUTER, _BLOOM),
    "falcon": Family(_falcon, _BLOOM_OUTER, _FALCON),
    "gemma2": Family(_gemma2, _OUTER, _GEMMA, gains_from_one=True),
    "gemma3_text": Family(_gemma3, _OUTER, _GEMMA, gains_from_one=True),
    "gemma4_text": Family(_gemma4, _OUTER, _GEMMA),
    "olmo": Family(_olmo, _OUTER, _LLAMA),
    "olmo2": Family(lambda c: _llama(c) | _OLMO2, _OUTER, _GEMMA),
    "olmo3": Family(lambda c: _with_layer_types(c, llama_like(c)) | _OLMO2, _OUTER, _GEMMA),
    "cohere": Family(_cohere, _OUTER, _LLAMA),
    "cohere2": Family(_cohere2, _OUTER, _LLAMA),
    "nemotron": Family(_nemotron, _OUTER, _LLAMA, gains_from_one=True),
    "smollm3": Family(_smollm3, _OUTER, _LLAMA),
    "deepseek_v3": Family(_deepseek_v3, _OUTER, _DEEPSEEK),
    "qwen3_next": Family(_qwen3_next, _OUTER, _QWEN3_NEXT, gains_from_one=True),
}
