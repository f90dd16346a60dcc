# Your own text: a file, or a folder with one document in each file.
kind: text
path: null
encoding: utf-8
val_fraction: 0.05
val_bytes: ???  # the most held-out text that is scored, set by the size
cache_dir: ${output_dir}/cache
