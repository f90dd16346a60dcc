# @package _global_
# The best design of ablate's own studies, and no published model: three Mamba-2 layers to one of attention, with Canon
# layers. It was chosen at width 64, on bytes, where the narrower FFN gives it as many parameters as the default.
defaults:
  - override /pattern: hybrid
  - _self_
preset: best_small
pattern:
  ratio: ${ratio_within:3,${model.n_layers}}
model: {canon: true, ffn_ratio: 2.75}
