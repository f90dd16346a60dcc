# @package _global_
# Mamba-2: no attention, no FFN and no positions. A layer has about half a transformer layer's parameters.
defaults:
  - override /position: none
  - override /attention: mamba2
  - override /ffn: none
  - _self_
preset: mamba2
norm: {eps: 1e-5}
