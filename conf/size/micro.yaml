# @package _global_
# For tests: trains in seconds.
size: micro
model: {d_model: 64, n_layers: 4, n_heads: 4}
train: {seq_len: 32, batch_size: 8, steps: 40, checkpoint_every: 100}
optimizer: {lr: 8e-3}
data: {val_bytes: 2048}
