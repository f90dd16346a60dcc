# Multi-query attention: one key-value head.
kind: mqa
dropout: 0.0  # on the attention weights
kernel: auto  # or dense, blocked, sdpa, flex, flash (the newest installed), flash2, flash3, flash4
