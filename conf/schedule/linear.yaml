# Warm up, then fall linearly to `final` times the peak.
kind: linear
warmup: 0.1  # below 1, a fraction of the run; from 1 up, steps
final: 0.0
