# A Hugging Face dataset by name, streamed up to a budget.
kind: hub
name: null
subset: null
revision: null
split: train
val_split: null  # in place of val_fraction
field: text
max_tokens: ${product:${train.steps},${train.batch_size},${train.seq_len}}
bytes_per_token: 5.0  # the budget is taken in bytes, so that every tokenizer gets the same text
val_fraction: null  # the share to hold out; null: 0.05
val_bytes: ???  # the most held-out text that is scored, set by the size
cache_dir: ${output_dir}/cache
