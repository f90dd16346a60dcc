# @package _global_
# The decoder of Vaswani et al. 2017, without its dropout of 0.1 and its label smoothing.
# Unverified: transformers has no reference for it.
defaults:
  - override /norm_placement: post
  - override /norm: layernorm
  - override /activation: relu
  - override /position: sinusoidal
  - override /init: xavier
  - _self_
preset: transformer2017
model: {bias: [ffn], tie_embeddings: true, scale_embeddings: true}
