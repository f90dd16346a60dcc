# Selective copying: random symbols scattered among dots, and after a gap the same in a row. Only the copy is scored.
kind: selective_copy
distance: ${part:${train.seq_len},2}  # the least from an answer back to what gives it away: half the context
span: 4  # symbols to copy
spread: 12  # places that they are scattered over
symbols: 16  # chance is one in this many
val_bytes: ???  # tokens to validate on, set by the size
cache_dir: ${output_dir}/cache
