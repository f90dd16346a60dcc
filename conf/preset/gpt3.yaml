# @package _global_
# GPT-3: GPT-2 with banded attention in every other layer. The band's width is unpublished, and here a
# quarter of the context. Unverified: there is no reference implementation.
defaults:
  - override /norm: layernorm
  - override /activation: gelu_tanh
  - override /position: learned
  - override /pattern: alternating
  - override /init: gpt2
  - _self_
preset: gpt3
model: {bias: true, tie_embeddings: true}
