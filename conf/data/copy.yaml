# Copying: random symbols, and after a gap the same again. Only the copy is scored.
kind: copy
distance: ${part:${train.seq_len},2}  # the least from an answer back to what gives it away: half the context
span: 8  # symbols to copy
symbols: 16  # chance is one in this many
val_bytes: ???  # tokens to validate on, set by the size
cache_dir: ${output_dir}/cache
