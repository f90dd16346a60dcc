# Warm up, hold, then fall linearly over the last `cooldown` of the run.
kind: wsd
warmup: 0.1  # below 1, a fraction of the run; from 1 up, steps
final: 0.0
cooldown: 0.2
