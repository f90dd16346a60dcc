# `ratio` windowed layers, then a global one.
kind: local_global
window: ${part:${train.seq_len},4}  # a quarter of the context
ratio: 3
