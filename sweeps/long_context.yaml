# The keys lie half a context back. Windows of a 32nd of it cannot reach them through 16 layers.
question: Which cheaper patterns of attention still recall distant tokens?
base: [data=recall]
metric: accuracy
arms:
  full: [pattern=full]
  sliding: [pattern=sliding, pattern.window*=0.125]
  local_global: [pattern=local_global, pattern.window*=0.125]
  local_global_nope: [pattern=local_global_nope, pattern.window*=0.125]
  hybrid_deltanet: [pattern=hybrid_deltanet]
