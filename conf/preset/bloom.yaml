# @package _global_
# BLOOM: ALiBi, and a norm on the embedding. Without its init.
defaults:
  - override /norm: layernorm
  - override /activation: gelu_tanh
  - override /position: alibi
  - _self_
preset: bloom
model: {bias: true, tie_embeddings: true, embedding_norm: true}
