# Settings at which full attention learns the task in under three minutes on one core.
# Four layers with windows of 2 reach 4 tokens back.
question: Can a short window follow a chain of two links from 8 tokens back, as full attention does?
base:
  - size=tiny
  - model.d_model=64
  - model.n_heads=2
  - train.seq_len=32
  - train.probe_every=null
  - data.val_bytes=8192
  - optimizer=muon
  - optimizer.lr=1e-2
  - data=hops
  - data.symbols=8
  - model.n_layers=4
  - model.ffn_ratio=1
  - train.batch_size=32
  - train.steps=2400
metric: accuracy
tune: none
seeds: auto
arms:
  full: [pattern=full]
  short window: [pattern=sliding, pattern.window=2]
