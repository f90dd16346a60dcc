# @package _global_
# Qwen3-Next's style: three DeltaNet layers to one of gated attention, and a gated shared expert. It has 4 of 32
# experts, where the model has 10 of 512. Gains are w, not 1 + w.
defaults:
  - override /position: partial_rope
  - override /attention: gqa
  - override /ffn: moe
  - override /pattern: hybrid_deltanet
  - override /stability: [qk_norm]
  - _self_
preset: qwen3_next
position: {theta: 1e7}
attention: {gate: true}
ffn: {experts: 32, active: 4, shared: 1, shared_gate: true}
pattern:
  key_heads: ${kv_heads:${model.n_heads},2}
model: {ffn_ratio: 4.125}
