# @package _global_
# Command R: parallel blocks, and logits scaled by 1/16. That scale was chosen for a width of 8,192, and slows a
# small model. Its theta is transformers' default, and not the long-context release's.
defaults:
  - override /norm: layernorm_no_bias
  - override /block: parallel
  - _self_
preset: cohere
position: {theta: 5e5, pairing: adjacent}
model: {ffn_ratio: 4.125, tie_embeddings: true, logit_scale: 0.0625}
