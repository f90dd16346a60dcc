"""The families of transformers: which function reads each one's config, and what it calls each weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ablate.hf import reading
from ablate.hf.fields import Fields, Settings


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


def _mamba(module: str) -> dict[str, str]:
    renamed = {"conv": "conv1d.weight", "conv_bias": "conv1d.bias", "log_decay": "A_log", "decay_bias": "dt_bias"}
    renamed |= {"skip": "D", "gain": "norm.weight", "out": "out_proj"}
    fused = _fused(f"{module}.in_proj", "z", "x", "b", "c", "dt")
    return fused | {f"mixer.{ours}": f"{module}.{theirs}" for ours, theirs in renamed.items()}


# An export takes the first family that fits, so the most widely supported come first.
FAMILIES = {
    "llama": Family(reading.llama, OUTER, LLAMA),
    "mistral": Family(reading.mistral, OUTER, LLAMA),
    "qwen2": Family(reading.qwen2, OUTER, LLAMA),
    "qwen3": Family(reading.qwen3, OUTER, LLAMA),
    "gpt2": Family(reading.gpt2, GPT_OUTER, GPT2, transposed=True),
    "opt": Family(reading.opt, OPT_OUTER, OPT, unused_positions=2),
    "gptj": Family(reading.gptj, GPT_OUTER, GPTJ),
    "gpt_neox": Family(reading.gpt_neox, NEOX_OUTER, NEOX),
    "bloom": Family(reading.bloom, BLOOM_OUTER, BLOOM),
    "falcon": Family(reading.falcon, BLOOM_OUTER, FALCON),
    "gemma2": Family(reading.gemma2, OUTER, GEMMA, gains_from_one=True),
    "gemma3_text": Family(reading.gemma3, OUTER, GEMMA, gains_from_one=True),
    "gemma4_text": Family(reading.gemma4, OUTER, GEMMA),
    "olmo": Family(reading.olmo, OUTER, LLAMA),
    "olmo2": Family(reading.olmo2, OUTER, GEMMA),
    "olmo3": Family(reading.olmo3, OUTER, GEMMA),
    "cohere": Family(reading.cohere, OUTER, LLAMA),
    "cohere2": Family(reading.cohere2, OUTER, LLAMA),
    "nemotron": Family(reading.nemotron, OUTER, LLAMA, gains_from_one=True),
    "smollm3": Family(reading.smollm3, OUTER, LLAMA),
    "mixtral": Family(reading.mixtral, OUTER, MIXTRAL),
    "qwen3_moe": Family(reading.qwen3_moe, OUTER, MIXTRAL),
    "olmoe": Family(reading.olmoe, OUTER, MIXTRAL),
    "gpt_oss": Family(reading.gpt_oss, OUTER, GPT_OSS, interleaved_experts=True),
    "deepseek_v3": Family(reading.deepseek_v3, OUTER, DEEPSEEK),
    "qwen3_next": Family(reading.qwen3_next, OUTER, QWEN3_NEXT, DELTANET, gains_from_one=True),
    "mamba2": Family(reading.mamba2, MAMBA_OUTER, {"mixer_input": "norm"}, _mamba("mixer")),
    "bamba": Family(reading.bamba, BAMBA_OUTER, BAMBA, _mamba("mamba")),
}
