# Grouped-query attention: query heads share key-value heads.
defaults: [mha, _self_]
kind: gqa
kv_heads: ${kv_heads:${model.n_heads},4}  # up to 4 query heads to a group, in at least 2 groups
