# Gated, as in gpt-oss: g * sigmoid(alpha g) * (u + 1), with both clamped.
kind: clamped_swiglu
alpha: 1.702
limit: 7.0
