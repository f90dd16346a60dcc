"""Tiny transformers models with every weight randomised, and for each the knob that tells it from its neighbours."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMALL = {"vocab_size": 96, "hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 6}
SMALL |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
LONG = {"max_position_embeddings": 64}
LLAMA = {"intermediate_size": 77, "num_key_value_heads": 2, **LONG}
WINDOWED = LLAMA | {"sliding_window": 5}
GEMMA = WINDOWED | {"head_dim": 16}
LAST_GLOBAL = ["sliding_attention"] * 3 + ["full_attention"]
MLA = LLAMA | {"num_key_value_heads": 6, "first_k_dense_replace": 4, "kv_lora_rank": 12, "qk_rope_head_dim": 4}
MLA |= {"qk_nope_head_dim": 8, "v_head_dim": 6}
HYBRID = LLAMA | {"head_dim": 16, "mlp_only_layers": [0, 1, 2, 3], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
EXPERTS = LLAMA | {"num_experts": 6, "num_experts_per_tok": 2}
NARROW = {"moe_intermediate_size": 20}
ROUTED = (
    MLA | NARROW | {"q_lora_rank": 20, "n_routed_experts": 12, "num_experts_per_tok": 3, "first_k_dense_replace": 1}
)
NEXT = HYBRID | EXPERTS | NARROW | {"mlp_only_layers": []}
MAMBA = {"num_heads": 8, "head_dim": 12, "state_size": 10, "n_groups": 2, "chunk_size": 16}
BAMBA = LLAMA | {"mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 16}


def rope(method, **fields):
    return {"rope_parameters": {"rope_type": method, "rope_theta": 100.0, **fields}}


STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 16}
YARN = {**STRETCHED, "beta_fast": 2.0, "beta_slow": 0.5}
LLAMA3 = {**STRETCHED, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
THETAS = {"sliding_attention": rope("default")["rope_parameters"]}
THETAS["full_attention"] = rope("linear", factor=8.0, rope_theta=1e3)["rope_parameters"]

# The name, whose first word is the family: its config, and a knob to flip.
CASES = {
    "gpt2": (LONG, {"activation": {"kind": "gelu"}}),
    "gpt2 unscaled": (
        LONG | {"scale_attn_weights": False, "tie_word_embeddings": False},
        {"attention": {"scale": None}},
    ),
    "opt": (LONG | {"ffn_dim": 77, "word_embed_proj_dim": 48}, {"activation": {"kind": "gelu"}}),
    "opt post-norm": (
        LONG | {"ffn_dim": 77, "word_embed_proj_dim": 48, "do_layer_norm_before": False},
        {"norm_placement": {"kind": "pre"}},
    ),
    "gptj": (LONG | {"rotary_dim": 4}, {"position": {"pairing": "half"}}),
    "gpt_neox": (LONG | {"intermediate_size": 77, "rotary_pct": 0.5}, {"block": {"shared_norm": True}}),
    "gpt_neox serial": (
        LONG | {"intermediate_size": 77, "rotary_pct": 0.5, "use_parallel_residual": False, "attention_bias": False},
        {"position": {"kind": "p_rope"}},
    ),
    "bloom": ({}, {"position": {"kind": "none"}}),
    "falcon": (LONG, {"block": {"kind": "serial", "shared_norm": ...}}),
    "falcon new": (LONG | {"new_decoder_architecture": True, "num_kv_heads": 2}, {"block": {"shared_norm": True}}),
    "falcon serial": (
        LONG | {"multi_query": False, "parallel_attn": False, "bias": True},
        {"block": {"kind": "parallel"}},
    ),
    "llama": (LLAMA, {"position": {"pairing": "adjacent"}}),
    "llama biased": (LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 12}, {"model": {"bias": ["qkv"]}}),
    "llama linear": (LLAMA | rope("linear", factor=4.0), {"position": {"scaling": "ntk"}}),
    "llama yarn": (LLAMA | {"head_dim": 32} | rope("yarn", **YARN), {"position": {"magnitude": 1.0}}),
    "llama llama3": (LLAMA | {"head_dim": 32} | rope("llama3", **LLAMA3), {"position": {"fast_turns": 4.0}}),
    "mistral": (WINDOWED, {"pattern": {"window": 6}}),
    "qwen2": (WINDOWED | {"use_sliding_window": True, "max_window_layers": 2}, {"model": {"bias": False}}),
    "qwen3": (LLAMA | {"head_dim": 16}, {"stability": {"qk_norm": None}}),
    "gemma2": (
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 10},
        {"stability": {"attn_softcap": None}},
    ),
    "gemma3_text": (
        GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": 10, "rope_parameters": THETAS},
        {"position": {"local_theta": None}},
    ),
    "gemma4_text": (
        GEMMA
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 2.0}
        | {"num_hidden_layers": 7},
        {"attention": {"v_norm": False}},
    ),
    "olmo": (LLAMA, {"norm": {"kind": "rmsnorm"}}),
    "olmo2": (LLAMA, {"norm_placement": {"kind": "double"}}),
    "olmo3": (WINDOWED, {"pattern": {"layers": "GLLL"}}),
    "cohere": (LLAMA | {"use_qk_norm": True}, {"model": {"logit_scale": 1.0}}),
    "cohere2": (WINDOWED | {"logit_scale": 0.5}, {"pattern": {"layers": "LLLG"}}),
    "nemotron": (LLAMA, {"activation": {"kind": "relu"}}),
    "smollm3": (LLAMA, {"pattern": {"layers": "G"}}),
    "deepseek_v3": (MLA | {"q_lora_rank": 20, "attention_bias": True}, {"position": {"pairing": "half"}}),
    "deepseek_v3 yarn": (
        MLA | {"q_lora_rank": None} | rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0),
        {"attention": {"scale": None}},
    ),
    "qwen3_next": (HYBRID, {"attention": {"gate": False}}),
    "qwen3_next experts": (NEXT | {"shared_expert_intermediate_size": 28}, {"ffn": {"shared_gate": False}}),
    "qwen3_next unshared": (NEXT | {"shared_expert_intermediate_size": 0}, {"ffn": {"active": 3}}),
    "mixtral": (EXPERTS, {"ffn": {"renormalize": False}}),
    "qwen3_moe": (EXPERTS | NARROW | {"head_dim": 16, "norm_topk_prob": True}, {"ffn": {"scoring": "sigmoid"}}),
    "qwen3_moe sparse": (EXPERTS | NARROW | {"decoder_sparse_step": 2}, {"ffn": {"renormalize": True}}),
    "olmoe": (EXPERTS, {"ffn": {"renormalize": True}}),
    "gpt_oss": (
        EXPERTS | GEMMA | {"swiglu_limit": 1.5} | rope("yarn", **YARN, truncate=False),
        {"activation": {"limit": 7.0}},
    ),
    "gpt_oss ramp": (EXPERTS | GEMMA | rope("yarn", **YARN, truncate=False), {"position": {"whole_pairs": True}}),
    "deepseek_v3 experts": (
        ROUTED | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2},
        {"ffn": {"bias_rate": 0.0}},
    ),
    "deepseek_v3 groups": (
        ROUTED | {"n_group": 3, "topk_group": 1, "n_shared_experts": 0},
        {"ffn": {"active_groups": 2}},
    ),
    "mamba2": (MAMBA, {"attention": {"conv_bias": False}}),
    "bamba": (BAMBA | {"attn_layer_indices": [2]}, {"position": {"fraction": 1.0}}),
    "bamba alone": (BAMBA | {"mamba_n_groups": 2, "use_cache": False}, {"attention": {"conv_bias": False}}),
}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
TOKENS = torch.randint(1, 96, (2, 40), generator=torch.Generator().manual_seed(0))


def config_for(case, **changes):
    family = case.split()[0]
    fields = SMALL | CASES[case][0] | changes
    if family == "mamba2":
        del fields["num_attention_heads"]
    aliases = AutoConfig.for_model(family).attribute_map
    return AutoConfig.for_model(family, **{aliases.get(key, key): value for key, value in fields.items()})


@functools.cache
def reference(case):
    """At transformers' own init, a missing cap moves the logits by only 2e-7."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_for(case), **EAGER).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                # At its own init a head forgets all but the last token, which leaves the recurrence untested and
                # the output so near zero before its norm that transformers' two algorithms differ by 6e-5.
                parameter.normal_(-3, 1)
            elif name.endswith("dt_bias") and "linear_attn" not in name:
                parameter.normal_(0, 1)  # at its own init the steps are so small that the state hardly matters
            elif parameter.ndim == 1 or "norm" in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
            else:
                parameter.normal_(0, 48**-0.5)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.1)
    return model
