# A windowed layer, then a global one.
kind: alternating
window: ${part:${train.seq_len},4}  # a quarter of the context
