# Warm up, then half a cosine down to `final` times the peak.
kind: cosine
warmup: 0.1  # below 1, a fraction of the run; from 1 up, steps
final: 0.1
