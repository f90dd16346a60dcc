# @package _global_
# OPT: GPT-2 with ReLU. Without its dropout of 0.1, and the two unused rows of its position table.
defaults:
  - override /norm: layernorm
  - override /activation: relu
  - override /position: learned
  - override /init: gpt2
  - _self_
preset: opt
model: {bias: true, tie_embeddings: true}
