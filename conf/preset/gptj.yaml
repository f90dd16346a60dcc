# @package _global_
# GPT-J: parallel blocks, and RoPE on a quarter of each head. Without its init.
defaults:
  - override /norm: layernorm
  - override /activation: gelu_tanh
  - override /position: partial_rope
  - override /block: parallel
  - _self_
preset: gptj
position: {pairing: adjacent}
model: {bias: [ffn, head]}
