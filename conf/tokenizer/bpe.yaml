# Byte-level BPE, trained on the training split.
kind: bpe
vocab_size: 4096
train_bytes: 100000000  # the most text to train it on, spread over the split
