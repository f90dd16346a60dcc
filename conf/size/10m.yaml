# @package _global_
# For one GPU: 10.6M parameters in the layers, and 0.2B tokens.
defaults:
  - override /data: fineweb_edu
  - override /tokenizer: bpe
  - _self_

size: 10m
model: {d_model: 384, n_layers: 6, n_heads: 6}
train: {seq_len: 512, batch_size: 64, steps: 6000, checkpoint_every: 1000}
optimizer:
  lr: ${starting_rate:10m,${train.batch_size},${train.seq_len},${parametrization}}  # 2e-3 as it stands
data: {val_bytes: 8388608}
