# @package _global_
# Qwen3 8B's style: GQA and QK-norm. The head dimension follows the size, where Qwen3 keeps it at 128.
defaults:
  - override /attention: gqa
  - override /stability: [qk_norm]
  - _self_
preset: qwen3
position: {theta: 1e6}
model: {ffn_ratio: 4.5}
