# @package _global_
# DeepSeek-V3, dense: latent attention. Its latents are 1/14 and 3/14 of its width, and here both are a quarter.
# Without its experts, YaRN and multi-token prediction.
defaults:
  - override /attention: mla
  - _self_
preset: deepseek_v3
position: {pairing: adjacent}
attention:
  q_rank: ${part:${model.d_model},4}
model: {ffn_ratio: 3.857}
