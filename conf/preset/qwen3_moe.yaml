# @package _global_
# Qwen3 30B-A3B's style: GQA and QK-norm. It has 2 of 32 experts, where the model has 8 of 128.
defaults:
  - override /attention: gqa
  - override /ffn: moe
  - override /stability: [qk_norm]
  - _self_
preset: qwen3_moe
position: {theta: 1e6}
ffn: {experts: 32}
model: {ffn_ratio: 4.5}
