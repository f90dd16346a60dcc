# @package _global_
# Nemotron-4: squared ReLU, and RoPE on half of each head. Gains are w, not 1 + w.
defaults:
  - override /norm: layernorm
  - override /activation: relu2
  - override /position: partial_rope
  - override /attention: gqa
  - _self_
preset: nemotron
position: {fraction: 0.5}
