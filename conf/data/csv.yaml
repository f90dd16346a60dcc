# CSV or TSV with a header, plain, gzip or zstd, with one document in each row.
kind: csv
path: null  # a file, a folder or a glob
val_path: null  # validation data of your own, in place of val_fraction
field: text  # the column
encoding: utf-8
quoting: true  # false: a double quote is an ordinary character
val_fraction: null  # the share to hold out; null: 0.05
val_bytes: ???  # the most held-out text that is scored, set by the size
cache_dir: ${output_dir}/cache
