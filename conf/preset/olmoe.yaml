# @package _global_
# OLMoE's style: QK-norm over the whole projection, and a z-loss on the router, whose scores are not renormalised.
# It has 2 of 16 experts, where the model has 8 of 64.
defaults:
  - override /ffn: moe
  - override /stability: [qk_norm]
  - _self_
preset: olmoe
norm: {eps: 1e-5}
ffn: {experts: 16, renormalize: false, z_loss: 0.001}
stability: {qk_norm: {scope: whole}}
model: {ffn_ratio: 6.0}
