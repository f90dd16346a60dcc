# Warm up, then hold.
kind: constant
warmup: 0.1  # below 1, a fraction of the run; from 1 up, steps
