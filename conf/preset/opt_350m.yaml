# @package _global_
# OPT 350M, the post-norm one. Without its projections to a narrower embedding, and its dropout of 0.1.
defaults:
  - override /norm_placement: post
  - override /norm: layernorm
  - override /activation: relu
  - override /position: learned
  - override /init: gpt2
  - _self_
preset: opt_350m
model: {bias: true, tie_embeddings: true}
