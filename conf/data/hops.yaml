# k-hop lookup: chains of keys that each end in a value, and after a gap each key again. Only the answers are scored.
kind: hops
distance: ${part:${train.seq_len},4}  # the least from an answer back to what gives it away: a quarter of the context
hops: 2  # links in a chain
chains: 3
symbols: 16  # chance is one in this many
val_bytes: ???  # tokens to validate on, set by the size
cache_dir: ${output_dir}/cache
