# @package _global_
# Gemma 2's style: double norms, alternating windows and both soft-caps. Gains are w, not 1 + w.
defaults:
  - override /norm_placement: double
  - override /activation: geglu
  - override /attention: gqa
  - override /pattern: alternating
  - override /stability: [attn_softcap, logit_softcap]
  - _self_
preset: gemma2
activation: {tanh: true}
attention:
  kv_heads: ${kv_heads:${model.n_heads},2}
pattern:
  window: ${part:${train.seq_len},2}
model: {ffn_ratio: 6.0, tie_embeddings: true, scale_embeddings: true}
