# Every layer sees the last `window` tokens, its own included.
kind: sliding
window: ${part:${train.seq_len},4}  # a quarter of the context
