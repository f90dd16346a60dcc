# Settings at which full attention learns the task in under three minutes on one core.
# Two layers with windows of 4 reach 6 tokens back.
question: Can a short window copy scattered symbols from 12 tokens back, as full attention does?
base:
  - size=tiny
  - model.d_model=64
  - model.n_heads=2
  - train.seq_len=32
  - train.probe_every=null
  - data.val_bytes=8192
  - optimizer=muon
  - optimizer.lr=1e-2
  - data=selective_copy
  - data.distance=12
  - model.n_layers=2
  - train.batch_size=64
  - train.steps=600
metric: accuracy
tune: none
seeds: auto
arms:
  full: [pattern=full]
  short window: [pattern=sliding, pattern.window=4]
