# A control for the compute multiplier. It should come out near 1.5 run for run, and near 1 in FLOPs.
question: What is the baseline worth when it trains for 1.5 times the steps?
base: [size=tiny, model.d_model=64, model.n_layers=2, model.n_heads=4, train.seq_len=64, recipe=quiet]
worth: true
arms:
  baseline: []
  longer: [train.steps*=1.5]
