# @package _global_
# Gemma 3's style: five windowed layers to a global one, each kind with its own theta, and QK-norm for the
# caps. Gains are w, not 1 + w, and the window is a quarter of the context.
defaults:
  - override /norm_placement: double
  - override /activation: geglu
  - override /attention: gqa
  - override /pattern: local_global
  - override /stability: [qk_norm]
  - _self_
preset: gemma3_text
activation: {tanh: true}
position:
  theta: 1e6
  local_theta: ${if_local_and_global:${pattern},1e4}
attention:
  kv_heads: ${kv_heads:${model.n_heads},2}
pattern:
  ratio: ${ratio_within:5,${model.n_layers}}
model: {ffn_ratio: 6.0, tie_embeddings: true, scale_embeddings: true}
