# Multi-head attention: a key-value head for each query head.
kind: mha
dropout: 0.0  # on the attention weights
kernel: auto  # or dense, blocked, sdpa, flex, flash (the newest installed), flash2, flash3, flash4
