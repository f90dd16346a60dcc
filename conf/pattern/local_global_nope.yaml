# `ratio` windowed layers with positions, then a global one with none.
kind: local_global_nope
window: ${part:${train.seq_len},4}  # a quarter of the context
ratio: 3
