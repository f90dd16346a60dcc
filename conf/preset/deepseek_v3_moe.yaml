# @package _global_
# DeepSeek-V3 with its experts: sigmoid scores, choice within groups, bias balancing and a shared expert. It has 4 of 32
# after one dense layer, where the model has 8 of 256 after three. Its small balance loss is over the batch, not each
# sequence. Without its YaRN and multi-token prediction.
defaults:
  - override /attention: mla
  - override /ffn: moe
  - _self_
preset: deepseek_v3_moe
position: {pairing: adjacent}
attention:
  q_rank: ${part:${model.d_model},4}
ffn:
  experts: 32
  active: 4
  shared: 1
  dense_layers: 1
  scoring: sigmoid
  scale: 2.5
  groups: 4
  active_groups: 2
  balance: 0.0001
  bias_rate: 0.001
model: {ffn_ratio: 3.857}
