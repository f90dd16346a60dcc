# @package _global_
# Command R7B: parallel blocks, global layers with no positions, and logits scaled by 1/4. The window is half
# the context.
defaults:
  - override /norm: layernorm_no_bias
  - override /block: parallel
  - override /attention: gqa
  - override /pattern: local_global_nope
  - _self_
preset: cohere2
position: {theta: 5e4, pairing: adjacent}
pattern:
  window: ${part:${train.seq_len},2}
model: {ffn_ratio: 5.25, tie_embeddings: true, logit_scale: 0.25}
