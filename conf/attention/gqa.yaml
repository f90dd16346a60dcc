# Grouped-query attention: query heads share key-value heads.
kind: gqa
kv_heads: ${kv_heads:${model.n_heads},4}  # up to 4 query heads to a group, in at least 2 groups
dropout: 0.0  # on the attention weights
kernel: auto  # or dense, blocked, sdpa, flex, flash (the newest installed), flash2, flash3, flash4
