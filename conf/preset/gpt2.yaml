# @package _global_
# GPT-2, with its init and without its dropout of 0.1.
defaults:
  - override /norm: layernorm
  - override /activation: gelu_tanh
  - override /position: learned
  - override /init: gpt2
  - _self_
preset: gpt2
model: {bias: true, tie_embeddings: true}
