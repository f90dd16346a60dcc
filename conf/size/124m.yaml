# @package _global_
# GPT-2's shape (124M with its vocabulary, tied), and 2.5B tokens.
defaults:
  - override /data: fineweb_edu
  - override /tokenizer: gpt2
  - _self_

size: 124m
model: {d_model: 768, n_layers: 12, n_heads: 12}
train: {seq_len: 1024, batch_size: 512, steps: 4800, checkpoint_every: 500}
optimizer:
  lr: ${starting_rate:124m,${train.batch_size},${train.seq_len},${parametrization}}  # 1e-3 as it stands
data: {val_bytes: 8388608}
