# @package _global_
# SmolLM3: no positions in every fourth layer. Without its document masks and undecayed embeddings.
defaults:
  - override /attention: gqa
  - override /pattern: custom
  - _self_
preset: smollm3
position: {theta: 2e6}
pattern: {layers: GGGg}
model: {ffn_ratio: 8.0625, tie_embeddings: true}
