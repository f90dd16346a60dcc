# The arms take equal steps, so a larger vocabulary reads more text, and has a larger embedding and head.
question: Does a larger vocabulary lower the bits per byte?
arms:
  bytes: [tokenizer=bytes]
  bpe 1024: [tokenizer=bpe, tokenizer.vocab_size=1024]
  bpe 4096: [tokenizer=bpe, tokenizer.vocab_size=4096]
