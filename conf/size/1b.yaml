# @package _global_
# 1B parameters in the layers, and 21B tokens.
defaults:
  - override /data: fineweb_edu
  - override /tokenizer: gpt2
  - _self_

size: 1b
model: {d_model: 2048, n_layers: 20, n_heads: 16}
train: {seq_len: 2048, batch_size: 512, steps: 20000, checkpoint_every: 500}
optimizer:
  lr: ${starting_rate:1b,${train.batch_size},${train.seq_len},${parametrization}}  # 4e-4 as it stands
data: {val_bytes: 8388608}
