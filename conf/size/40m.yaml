# @package _global_
# 38M parameters in the layers, and 0.8B tokens.
size: 40m
model: {d_model: 512, n_layers: 12, n_heads: 8}
train: {seq_len: 1024, batch_size: 128, steps: 6000, checkpoint_every: 1000}
optimizer: {lr: 1.5e-3}
data: {val_bytes: 8388608}
