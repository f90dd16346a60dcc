# @package _global_
# OLMo 7B: norms with no parameters. Without the clipping of q, k and v in its later releases.
defaults:
  - override /norm: nonparametric
  - _self_
preset: olmo
model: {ffn_ratio: 4.03125}
