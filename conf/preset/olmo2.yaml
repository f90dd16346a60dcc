# @package _global_
# OLMo 2's style: norms on the branch outputs, QK-norm over the whole projection, and z-loss.
# Without its init and its undecayed embeddings.
defaults:
  - override /norm_placement: output
  - override /stability: [qk_norm, z_loss]
  - _self_
preset: olmo2
norm: {eps: 1e-5}
position: {theta: 5e5}
stability: {qk_norm: {scope: whole}}
