# @package _global_
# Llama 4's attention: three chunked layers, then a global one with no positions. Dense, and without its
# temperature for long contexts and Scout's QK-norm.
defaults:
  - override /attention: gqa
  - override /pattern: custom
  - _self_
preset: llama4
norm: {eps: 1e-5}
position: {theta: 5e5, pairing: adjacent}
pattern: {layers: CCCg}
model: {ffn_ratio: 4.8}
