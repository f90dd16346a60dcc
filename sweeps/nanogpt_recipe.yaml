# The shape and the number of tokens are those of nanoGPT's CPU recipe, and the text is meant to be tiny Shakespeare.
# Each arm has the optimizer and the learning rate that nanogpt_tuning.yaml found for it on other text.
question: What loss do the default and the best small design reach at the size of nanoGPT's CPU recipe?
base: [size=tiny, train.seq_len=64, train.batch_size=12, train.steps=2000, train.probe_every=null]
arms:
  default: [optimizer=muon, optimizer.lr=0.00308]
  best_small: [preset=best_small, model.ffn_ratio=2.875, optimizer=muon, optimizer.lr=0.002]
tune: none
seeds: auto
max_seeds: 5
