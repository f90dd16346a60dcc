# @package _global_
# Llama 3 8B's style: GQA, a large RoPE base and a wide FFN. Without 3.1's scaling of RoPE.
defaults:
  - override /attention: gqa
  - _self_
preset: llama3
norm: {eps: 1e-5}
position: {theta: 5e5}
model: {ffn_ratio: 5.25}
