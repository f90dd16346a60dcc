# @package _global_
# Grok-1 with one expert: double norms, GQA and an attention cap of 30. Without its output multiplier.
# Unverified: transformers has no reference for it.
defaults:
  - override /norm_placement: double
  - override /activation: geglu
  - override /attention: gqa
  - override /stability: [attn_softcap]
  - _self_
preset: grok
norm: {eps: 1e-5}
activation: {tanh: true}
stability: {attn_softcap: {cap: 30.0}}
model: {ffn_ratio: 8.0, tie_embeddings: true, scale_embeddings: true}
