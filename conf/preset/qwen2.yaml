# @package _global_
# Qwen2 7B's style: GQA, biases on q, k and v, and a very wide FFN. Its groups have 7 heads, and these up to 4.
defaults:
  - override /attention: gqa
  - _self_
preset: qwen2
position: {theta: 1e6}
model: {bias: [qkv], ffn_ratio: 7.93}
