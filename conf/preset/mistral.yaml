# @package _global_
# Mistral 7B's style: GQA, and a window of half the context in every layer, where it has 4,096.
defaults:
  - override /attention: gqa
  - override /pattern: sliding
  - _self_
preset: mistral
norm: {eps: 1e-5}
pattern:
  window: ${part:${train.seq_len},2}
model: {ffn_ratio: 5.25}
