# @package _global_
# Falcon 7B: parallel blocks and MQA. The larger ones have GQA and two norms. Without its init.
defaults:
  - override /norm: layernorm
  - override /activation: gelu
  - override /block: parallel
  - override /attention: mqa
  - _self_
preset: falcon
model: {tie_embeddings: true}
