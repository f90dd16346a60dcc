# @package _global_
# PaLM. It scales the embeddings up where PaLM scales the logits down: the same function at init.
# Unverified: there is no reference implementation.
defaults:
  - override /norm: layernorm_no_bias
  - override /block: parallel
  - override /attention: mqa
  - override /stability: [z_loss]
  - _self_
preset: palm
model: {ffn_ratio: 6.0, tie_embeddings: true, scale_embeddings: true}
