# Parquet, with one document in each row.
kind: parquet
path: null  # a file, a folder or a glob
val_path: null  # validation data of your own, in place of val_fraction
field: text
val_fraction: null  # the share to hold out; null: 0.05
val_bytes: ???  # the most held-out text that is scored, set by the size
cache_dir: ${output_dir}/cache
