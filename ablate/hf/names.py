"""What each family calls each weight. `Family` says how to read these tables."""


def _fused(name: str, *parts: str) -> dict[str, str]:
    return {f"mixer.{part}": name for part in parts}


OUTER = {"embedding": "embed_tokens", "blocks": "layers", "final_norm": "norm"}
GPT_OUTER = {"embedding": "wte", "schemes.0.table": "wpe", "blocks": "h", "final_norm": "ln_f"}
BLOOM_OUTER = GPT_OUTER | {"embedding": "word_embeddings", "embedding_norm": "word_embeddings_layernorm"}
OPT_OUTER = OUTER | {"schemes.0.table": "embed_positions", "final_norm": "final_layer_norm"}
NEOX_OUTER = OUTER | {"embedding": "embed_in", "final_norm": "final_layer_norm"}
LLAMA = {
    **{f"mixer.{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"mixer.{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "mixer.out": "self_attn.o_proj",
    "mixer_input": "input_layernorm",
    "ffn_input": "post_attention_layernorm",
}
GEMMA = LLAMA | {"mixer_output": "post_attention_layernorm", "ffn_input": "pre_feedforward_layernorm"}
GEMMA["ffn_output"] = "post_feedforward_layernorm"
GPT2 = {**_fused("attn.c_attn", *"qkv"), "mixer.out": "attn.c_proj", "ffn.up": "mlp.c_fc", "ffn.down": "mlp.c_proj"}
GPT2 |= {"mixer_input": "ln_1", "ffn_input": "ln_2"}
GPTJ = {f"mixer.{part}": f"attn.{part}_proj" for part in ("q", "k", "v", "out")}
GPTJ |= {"ffn.up": "mlp.fc_in", "ffn.down": "mlp.fc_out", "mixer_input": "ln_1"}
OPT = LLAMA | {"mixer.out": "self_attn.out_proj", "ffn.up": "fc1", "ffn.down": "fc2"}
OPT |= dict.fromkeys(["mixer_input", "mixer_stream"], "self_attn_layer_norm")
OPT |= dict.fromkeys(["ffn_input", "ffn_stream"], "final_layer_norm")
BLOOM = LLAMA | _fused("self_attention.query_key_value/k", *"qkv") | {"mixer.out": "self_attention.dense"}
BLOOM |= {"ffn.up": "mlp.dense_h_to_4h", "ffn.down": "mlp.dense_4h_to_h"}
NEOX = {ours: theirs.replace("self_attention", "attention") for ours, theirs in BLOOM.items()}
FALCON = BLOOM | {"mixer_input": "input_layernorm|ln_attn", "ffn_input": "post_attention_layernorm|ln_mlp"}
DEEPSEEK = LLAMA | {"mixer.q": "self_attn.q_proj|self_attn.q_b_proj", "mixer.q_down": "self_attn.q_a_proj"}
DEEPSEEK |= {"mixer.q_norm": "self_attn.q_a_layernorm", "mixer.kv_norm": "self_attn.kv_a_layernorm"}
DEEPSEEK |= _fused("self_attn.kv_a_proj_with_mqa", "kv_down", "k_shared")
DEEPSEEK |= _fused("self_attn.kv_b_proj/k_up", "k_up", "v_up")
QWEN3_NEXT = LLAMA | _fused("self_attn.q_proj/q", "q", "gate")
DELTANET = _fused("linear_attn.in_proj_qkvz/k", "q", "k", "v", "gate")
DELTANET |= _fused("linear_attn.in_proj_ba/k", "rate", "decay")
DELTANET |= {"mixer.conv": "linear_attn.conv1d.weight", "mixer.log_decay": "linear_attn.A_log"}
DELTANET |= {"mixer.decay_bias": "linear_attn.dt_bias", "mixer.norm": "linear_attn.norm"}
DELTANET |= {"mixer.out": "linear_attn.out_proj"}
_STACKS = {f"ffn.experts.{part}.weight": "mlp.experts.gate_up_proj" for part in ("gate", "up")}
_STACKS["ffn.experts.down.weight"] = "mlp.experts.down_proj"
MIXTRAL = LLAMA | _STACKS | {"ffn.router.project": "mlp.gate"}
GPT_OSS = MIXTRAL | {ours.replace(".weight", ".bias"): f"{theirs}_bias" for ours, theirs in _STACKS.items()}
GPT_OSS |= {"ffn.router.project": "mlp.router", "mixer.kernel.sinks": "self_attn.sinks"}
DEEPSEEK = MIXTRAL | DEEPSEEK | {"ffn.router.choice_bias": "mlp.gate.e_score_correction_bias"}
DEEPSEEK |= {f"ffn.shared.{part}": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")}
QWEN3_NEXT = MIXTRAL | QWEN3_NEXT | {"ffn.shared_gate": "mlp.shared_expert_gate"}
QWEN3_NEXT |= {f"ffn.shared.{part}": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")}
MAMBA_OUTER = {"embedding": "embeddings", "blocks": "layers", "final_norm": "norm_f"}
BAMBA_OUTER = OUTER | {"final_norm": "final_layernorm"}
BAMBA = LLAMA | {f"ffn.{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")}
BAMBA["ffn_input"] = "pre_ff_layernorm"


def mamba(module: str) -> dict[str, str]:
    renamed = {"conv": "conv1d.weight", "conv_bias": "conv1d.bias", "log_decay": "A_log", "decay_bias": "dt_bias"}
    renamed |= {"skip": "D", "gain": "norm.weight", "out": "out_proj"}
    fused = _fused(f"{module}.in_proj", "z", "x", "b", "c", "dt")
    return fused | {f"mixer.{ours}": f"{module}.{theirs}" for ours, theirs in renamed.items()}
