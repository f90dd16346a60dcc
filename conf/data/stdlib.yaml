# The source of the running Python's standard library, without tests: about 10 MB.
kind: stdlib
val_fraction: null  # the share to hold out; null: 0.05
val_bytes: ???  # the most held-out text that is scored, set by the size
cache_dir: ${output_dir}/cache
