# Token files, mapped in place: nanoGPT's .bin, llm.c and modded-nanogpt shards, or .npy.
kind: tokens
path: null  # a file, a folder or a glob
val_path: null  # validation data of your own, in place of val_fraction
dtype: null  # of a file with no header; null: uint16, or uint32 for a vocabulary over 65,536
vocab_size: null  # in place of naming the tokenizer that made them
val_fraction: null  # the share to hold out; null: 0.05
val_bytes: ???  # the most held-out text that is scored, set by the size
cache_dir: ${output_dir}/cache
