# @package _global_
# Chinchilla: RMSNorm, and T5's bias in place of its Transformer-XL positions. The paper names no activation,
# and this has GELU. Unverified: there is no reference implementation.
defaults:
  - override /activation: gelu
  - override /position: t5_relative
  - _self_
preset: chinchilla
