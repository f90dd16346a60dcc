# @package _global_
# Qwen3.5, dense and text only: three DeltaNet layers to one of gated attention. Gains are w, not 1 + w, and both
# kinds of layer have the size's head dimension.
defaults:
  - override /position: partial_rope
  - override /attention: gqa
  - override /pattern: hybrid_deltanet
  - override /stability: [qk_norm]
  - _self_
preset: qwen3_5
position: {theta: 1e7}
attention: {gate: true}
pattern:
  key_heads: ${kv_heads:${model.n_heads},2}
model: {ffn_ratio: 4.5}
