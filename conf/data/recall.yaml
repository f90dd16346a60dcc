# Associative recall: keys with their values, and after a gap each key again. Only the answers are scored.
kind: recall
distance: ${part:${train.seq_len},2}  # the least from an answer back to what gives it away: half the context
pairs: 4
symbols: 16  # chance is one in this many
val_bytes: ???  # tokens to validate on, set by the size
cache_dir: ${output_dir}/cache
