# @package _global_
# gpt-oss's style: sinks, biases, a window in every second layer, and a clamped SwiGLU. It has 2 of 16 experts, where
# the 20B model has 4 of 32. Without its YaRN.
defaults:
  - override /activation: clamped_swiglu
  - override /attention: gqa
  - override /ffn: moe
  - override /pattern: alternating
  - _self_
preset: gpt_oss
norm: {eps: 1e-5}
position: {theta: 1.5e5}
attention: {sinks: true}
ffn: {experts: 16}
model: {bias: true, ffn_ratio: 6.0}
