# @package _global_
# 38M parameters in the layers, and 0.8B tokens.
defaults:
  - override /data: fineweb_edu
  - override /tokenizer: bpe
  - _self_

size: 40m
model: {d_model: 512, n_layers: 12, n_heads: 8}
train: {seq_len: 1024, batch_size: 128, steps: 6000, checkpoint_every: 1000}
optimizer:
  lr: ${starting_rate:40m,${train.batch_size},${train.seq_len},${parametrization}}  # 1.5e-3 as it stands
data: {val_bytes: 8388608}
