# @package _global_
# Gemma 4's dense style: Gemma 3 with unscaled scores, a norm on the values, p-RoPE in the global layers and
# an output cap. Without its wider global heads, K = V, shared caches, per-layer inputs and forced last global layer.
defaults:
  - override /norm_placement: double
  - override /activation: geglu
  - override /attention: gqa
  - override /pattern: local_global
  - override /position: p_rope
  - override /stability: [qk_norm, logit_softcap]
  - _self_
preset: gemma4_text
activation: {tanh: true}
position:
  theta: 1e6
  local_theta: ${if_local_and_global:${pattern},1e4}
attention:
  kv_heads: ${kv_heads:${model.n_heads},2}
  scale: 1.0
  v_norm: true
pattern:
  ratio: ${ratio_within:5,${model.n_layers}}
model: {ffn_ratio: 6.0, tie_embeddings: true, scale_embeddings: true}
