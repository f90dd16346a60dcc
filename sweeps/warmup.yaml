question: Does post-norm need warmup more than pre-norm does?
factorial:
  norm_placement: [pre, post]
  schedule.warmup: [0.1, 0]
