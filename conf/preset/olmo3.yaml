# @package _global_
# Olmo 3's style: OLMo 2 with three windowed layers to a global one. Without the YaRN of its long-context stage.
defaults:
  - override /norm_placement: output
  - override /pattern: local_global
  - override /stability: [qk_norm, z_loss]
  - _self_
preset: olmo3
position: {theta: 5e5}
pattern:
  window: ${part:${train.seq_len},2}
stability: {qk_norm: {scope: whole}}
