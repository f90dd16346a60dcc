# @package _global_
# GPT-2 medium's shape, and 7B tokens.
defaults:
  - override /data: fineweb_edu
  - override /tokenizer: gpt2
  - _self_

size: 350m
model: {d_model: 1024, n_layers: 24, n_heads: 16}
train: {seq_len: 1024, batch_size: 512, steps: 13400, checkpoint_every: 500}
optimizer:
  lr: ${starting_rate:350m,${train.batch_size},${train.seq_len},${parametrization}}  # 6e-4 as it stands
data: {val_bytes: 8388608}
