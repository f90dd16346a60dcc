"""An architecture as a config of transformers.

Each family is offered the architecture in every spelling that it knows. Reading that config back shows which
knobs it could not take.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ablate import plugins
from ablate.errors import UsageError
from ablate.hf.families import BAMBA_FIELDS, FAMILIES, MAMBA2_FIELDS
from ablate.hf.fields import parse_config, require_transformers
from ablate.hf.importing import architecture_of
from ablate.hf.reading import GATED, PLAIN, yarn_gain
from ablate.model.architecture import Architecture
from ablate.model.knobs import knobs, letters

Config = dict[str, Any]


def nearest_family(architecture: Architecture) -> tuple[Config, dict[str, tuple[Any, Any]]]:
    """Its config, and each knob in the way: the model's value and the family's."""
    require_transformers()
    # A pattern is judged by the layers that it makes, and an init or an objective leaves no trace but the weights.
    parts = [part for part in architecture.parts() if part.group not in ("pattern", "init", "objective")]
    if own := [f"{part.group}={part.kind}" for part in parts if plugins.used_by([part])]:
        raise UsageError(f"No family of transformers expresses this variant: {own[0]} is a plug-in's.")
    tried, refusals = [], []
    for family in FAMILIES:
        try:
            tried.append(as_family(architecture, family))
        except UsageError as error:
            refusals.append(f"{family}: {error}")
        if tried and not tried[-1][1]:
            break
    if not tried:
        raise UsageError(f"No family of transformers has this shape. {refusals[0]}")
    return min(tried, key=lambda pair: len(pair[1]))


def as_family(architecture: Architecture, family: str) -> tuple[Config, dict[str, tuple[Any, Any]]]:
    with quiet():
        config = _offered(architecture, family)
        ours, theirs = knobs(architecture), knobs(architecture_of(config))
    differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    # A group's fields are beside the point where the option itself differs.
    telling = [key for key in differing if "." not in key or key.partition(".")[0] not in differing]
    return config, {key: (ours.get(key), theirs.get(key)) for key in telling}


def _offered(architecture: Architecture, family: str) -> Config:
    blank = parse_config({"model_type": family})
    known = {*blank.to_dict(), "head_dim"} if "num_key_value_heads" in blank.to_dict() else set(blank.to_dict())
    spelled = {blank.attribute_map.get(key, key): value for key, value in _spellings(architecture, family).items()}
    config = {key: value for key, value in spelled.items() if key in known and (key, family) != ("head_dim", "falcon")}
    config |= {key: 0.0 for key in known if key.endswith(("dropout", "_pdrop"))}
    if "full_attention" in (blank.to_dict().get("rope_parameters") or {}):
        local = knobs(architecture).get("position.local_theta")
        windowed = {"rope_type": "default", "rope_theta": local} if local else config["rope_parameters"]
        config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": dict(windowed)}
    if family == "gemma4_text":
        config["global_head_dim"] = config["head_dim"]
    return config | {"model_type": family}


def _spellings(architecture: Architecture, family: str) -> Config:
    k, layers = knobs(architecture), letters(architecture)
    k |= {"model.n_heads": architecture.model.n_heads, "model.head_dim": architecture.model.head_width}
    routed = k.get("model.ffn_layers", range(len(layers))) if "ffn.choice_bias" in k else []
    heads, bias, parallel = k["model.n_heads"], k["model.bias"], k["block"] == "parallel"
    kv_heads, two_norms = k.get("attention.kv_heads", heads), parallel and not k["block.shared_norm"]
    local = "linear_attention" if family == "qwen3_next" else "sliding_attention"
    is_local = [letter.upper() in ("D" if family == "qwen3_next" else "L") for letter in layers]
    window = k["pattern.window"] if "L" in layers.upper() else None
    spellings: dict[tuple[str, ...], Any] = {
        ("vocab_size", "vocab_size_per_layer_input"): architecture.vocab_size,
        ("max_position_embeddings",): architecture.seq_len,
        ("hidden_size", "word_embed_proj_dim"): k["model.d_model"],
        ("num_hidden_layers",): len(layers),
        ("first_k_dense_replace",): len(layers) - len(routed),
        ("num_attention_heads",): heads,
        ("num_key_value_heads", "num_kv_heads"): heads if family == "deepseek_v3" else kv_heads,
        ("head_dim", "qk_nope_head_dim"): k["model.head_dim"],
        ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"): k["FFN width"],
        ("hidden_act", "hidden_activation", "activation_function", "activation"): _activation(k, family),
        ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps"): k.get("norm.eps", 1e-6),
        ("layer_norm_elementwise_affine",): k["norm"] != "nonparametric",
        ("do_layer_norm_before",): k["norm_placement"] != "post",
        ("tie_word_embeddings",): k["model.tie_embeddings"],
        ("attention_bias", "enable_bias", "bias"): "qkv" in bias,
        ("mlp_bias",): "ffn" in bias,
        ("logit_scale",): float(k["model.logit_scale"]),
        ("use_parallel_residual", "parallel_attn"): parallel,
        ("new_decoder_architecture",): parallel and (two_norms or k["attention"] == "gqa"),
        ("num_ln_in_parallel_attn",): 2 if two_norms else 1,
        ("multi_query",): kv_heads == 1,
        ("scale_attn_weights",): k.get("attention.scale") != 1,
        ("query_pre_attn_scalar",): max(1, round(k.get("attention.scale", 1) ** -2)),
        ("final_logit_softcapping",): k["stability.logit_softcap"],
        ("attn_logit_softcapping",): k["stability.attn_softcap"] if family == "gemma2" else None,
        ("use_qk_norm",): k["stability.qk_norm"] == "each_head",
        ("layer_types",): [local if is_windowed else "full_attention" for is_windowed in is_local],
        ("no_rope_layers",): [int(letter.isupper() and k["position"] != "none") for letter in layers],
        # Some families make a windowed mask that no layer then uses, and need a size for it.
        ("sliding_window",): window
        or (architecture.seq_len if family.startswith(("olmo", "cohere", "gemma", "gpt_oss")) else None),
        ("use_sliding_window",): window is not None,
        ("rope_parameters",): _rope(k, partial=family in ("gpt_neox", "nemotron", "qwen3_next", "bamba")),
        ("rotary_dim",): round(k.get("position.fraction", 1) * k["model.head_dim"]),
        ("rope_interleave",): k.get("position.pairing") == "adjacent",
        ("hidden_size_per_layer_input", "num_nextn_predict_layers"): 0,
        ("mlp_only_layers",): [index for index in range(len(layers)) if index not in routed],
        ("attn_layer_indices",): [index for index, letter in enumerate(layers) if letter != "M"],
        ("q_lora_rank",): k.get("attention.q_rank"),
    }
    renamed = {"kv_lora_rank": "attention.kv_rank", "qk_rope_head_dim": "attention.rope_dim"}
    renamed |= {"v_head_dim": "attention.value_dim", "linear_conv_kernel_dim": "mixer.conv_width"}
    renamed |= {f"linear_num_{part}_heads": f"mixer.{part}_heads" for part in ("key", "value")}
    renamed |= {f"linear_{part}_head_dim": f"mixer.{part}_dim" for part in ("key", "value")}
    renamed |= {"swiglu_alpha": "activation.alpha", "swiglu_limit": "activation.limit"}
    if k.get("mixer") == "mamba2":
        renamed |= {
            theirs: f"mixer.{ours}" for fields in (MAMBA2_FIELDS, BAMBA_FIELDS) for ours, theirs in fields.items()
        }
        renamed["head_dim" if family == "mamba2" else "mamba_d_head"] = "mixer.head_dim"
    elif family == "bamba":  # whose config checks the heads of layers that it may not have
        spellings["mamba_n_heads",], spellings["mamba_d_head",] = 2, k["model.d_model"]
    if routed:
        spellings |= _of_experts(k)
    config = {name: value for names, value in spellings.items() for name in names}
    if family == "deepseek_v3":
        del config["head_dim"]  # it means the rotary part there
        if k.get("position.scaling") == "yarn" and "attention.rope_dim" in k:  # the one way to another scale
            gain = (k["attention.scale"] * (k["model.head_dim"] + k["attention.rope_dim"]) ** 0.5) ** 0.5
            config["rope_parameters"]["mscale_all_dim"] = round(
                (gain - 1) / (yarn_gain(k["position.factor"], 1) - 1), 6
            )
    return config | {theirs: k[ours] for theirs, ours in renamed.items() if ours in k}


def _of_experts(k: Config) -> dict[tuple[str, ...], Any]:
    return {
        ("num_experts", "num_local_experts", "n_routed_experts"): k["ffn.experts"],
        ("num_experts_per_tok",): k["ffn.active"],
        ("moe_intermediate_size",): k["ffn.width"],
        ("shared_expert_intermediate_size",): k["ffn.shared_width"],
        ("n_shared_experts",): k["ffn.shared_width"] // k["ffn.width"],
        ("norm_topk_prob",): k["ffn.renormalize"],
        ("routed_scaling_factor",): float(k["ffn.scale"]),
        ("n_group",): k["ffn.groups"],
        ("topk_group",): k["ffn.active_groups"] or 1,
    }


def _activation(k: Config, family: str) -> str:
    if k["activation"] == "geglu":
        return "gelu_pytorch_tanh" if k["activation.tanh"] else "gelu"
    known = PLAIN if family in ("gpt2", "opt", "gptj", "gpt_neox", "falcon", "nemotron") else GATED
    return next((name for name, kind in known.items() if kind == k["activation"]), "silu")


def _rope(k: Config, *, partial: bool) -> Config:
    method = "proportional" if k["position"] == "p_rope" else k.get("position.scaling", "default")
    stated = {"rope_type": method, "rope_theta": float(k.get("position.theta", 1e4))}
    if partial or method == "proportional":
        stated["partial_rotary_factor"] = k.get("position.fraction", 1.0)
    names = {"factor": "factor"}
    if method == "yarn":
        names |= {"beta_slow": "slow_turns", "beta_fast": "fast_turns", "attention_factor": "magnitude"}
        stated |= {} if k["position.whole_pairs"] else {"truncate": False}
    if method == "llama3":
        names |= {"low_freq_factor": "slow_turns", "high_freq_factor": "fast_turns"}
    if method in ("yarn", "llama3"):
        stated["original_max_position_embeddings"] = k["position.original_context"]
    return stated | {theirs: float(k[key]) for theirs, ours in names.items() if (key := f"position.{ours}") in k}


@contextmanager
def quiet() -> Iterator[None]:
    """transformers comments on every config that is only being tried."""
    require_transformers()
    from transformers import logging as theirs

    before, bars = theirs.get_verbosity(), theirs.is_progress_bar_enabled()
    theirs.set_verbosity_error()
    theirs.disable_progress_bar()
    try:
        yield
    finally:
        theirs.set_verbosity(before)
        if bars:
            theirs.enable_progress_bar()
