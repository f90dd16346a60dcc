# Your own text, with one document in each file.
kind: text
path: null  # a file, a folder or a glob
val_path: null  # validation data of your own, in place of val_fraction
encoding: utf-8
val_fraction: null  # the share to hold out; null: 0.05
val_bytes: ???  # the most held-out text that is scored, set by the size
cache_dir: ${output_dir}/cache
