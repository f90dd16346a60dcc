# Every layer sees only its own block of `window` tokens.
kind: chunked
window: ${part:${train.seq_len},4}  # a quarter of the context
