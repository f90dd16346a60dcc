# @package _global_
# For one GPU: 10.6M parameters in the layers, and 0.2B tokens.
size: 10m
model: {d_model: 384, n_layers: 6, n_heads: 6}
train: {seq_len: 512, batch_size: 64, steps: 6000, checkpoint_every: 1000}
optimizer: {lr: 2e-3}
data: {val_bytes: 8388608}
