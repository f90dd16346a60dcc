# @package _global_
# Command A's style, without its logit scale: parallel blocks, and global layers with no positions.
defaults:
  - override /norm: layernorm_no_bias
  - override /block: parallel
  - override /attention: gqa
  - override /pattern: local_global_nope
  - _self_
preset: command_a
position: {pairing: adjacent}
model: {tie_embeddings: true}
