# @package _global_
# Mixtral 8x7B's style: GQA, and 2 of 8 experts, each 3.5 times the model's width.
defaults:
  - override /attention: gqa
  - override /ffn: moe
  - _self_
preset: mixtral
norm: {eps: 1e-5}
position: {theta: 1e6}
model: {ffn_ratio: 10.5}
