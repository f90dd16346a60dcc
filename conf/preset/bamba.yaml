# @package _global_
# Bamba's style: nine Mamba-2 layers to one of GQA, which turns half of each head, and an FFN in every layer.
defaults:
  - override /position: partial_rope
  - override /attention: gqa
  - override /pattern: hybrid
  - _self_
preset: bamba
norm: {eps: 1e-5}
position: {fraction: 0.5}
pattern:
  ratio: ${ratio_within:9,${model.n_layers}}
model: {ffn_ratio: 5.25}
