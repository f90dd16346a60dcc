# @package _global_
# GPT-NeoX: parallel blocks with two norms, and RoPE on a quarter of each head. Without its init.
defaults:
  - override /norm: layernorm
  - override /activation: gelu
  - override /position: partial_rope
  - override /block: parallel
  - _self_
preset: gpt_neox
block: {shared_norm: false}
model: {bias: true}
