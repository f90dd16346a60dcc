# @package _global_
# For a CPU: 0.8M parameters in the layers, and 0.8M tokens.
size: tiny
model: {d_model: 128, n_layers: 4, n_heads: 4}
train: {seq_len: 128, batch_size: 16, steps: 400, checkpoint_every: 100}
optimizer: {lr: 4e-3}
data: {val_bytes: 65536}
