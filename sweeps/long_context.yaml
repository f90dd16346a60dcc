# The keys lie half a context back. Windows of a 32nd of it cannot reach them through 16 layers.
question: Which cheaper patterns of attention keep associative recall?
base: [data=recall]
metric: accuracy
arms:
  full: [pattern=full]
  sliding: [pattern=sliding, &window "pattern.window=${part:${train.seq_len},32}"]
  local_global: [pattern=local_global, *window]
  local_global_nope: [pattern=local_global_nope, *window]
  hybrid_deltanet: [pattern=hybrid_deltanet]
