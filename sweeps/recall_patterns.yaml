# The settings are those of recall.yaml. In the mixed arms the cheap layer comes first, and then a global one.
question: Which cheaper layers can still recall a value from 16 tokens back?
base:
  - size=tiny
  - model.d_model=64
  - model.n_heads=2
  - train.seq_len=32
  - train.probe_every=null
  - data.val_bytes=8192
  - optimizer=muon
  - optimizer.lr=1e-2
  - data=recall
  - model.n_layers=2
  - train.batch_size=64
  - train.steps=400
metric: accuracy
seeds: auto
arms:
  full: [pattern=full]
  windows: [pattern=sliding, pattern.window=4]
  window and global: [pattern=local_global, pattern.ratio=1, pattern.window=4]
  window and global with no positions: [pattern=local_global_nope, pattern.ratio=1, pattern.window=4]
  DeltaNet: [attention=gated_deltanet]
  Mamba-2: [attention=mamba2]
  DeltaNet and global: [pattern=hybrid_deltanet, pattern.ratio=1]
  Mamba-2 and global: [pattern=hybrid, pattern.mixer=mamba2, pattern.ratio=1]
