# The shape and the number of tokens are those of nanoGPT's CPU recipe. Run this on other text than tiny Shakespeare.
question: Which optimizer and learning rate suit the default and the best small design, at the size of nanoGPT's CPU recipe?
base: [size=tiny, train.seq_len=64, train.batch_size=12, train.steps=2000, train.probe_every=null]
arms:
  default: []
  best_small: [preset=best_small, model.ffn_ratio=2.875]  # as many parameters as the default at this width
across: {optimizer: [adamw, muon]}
seeds: auto
max_seeds: 3
