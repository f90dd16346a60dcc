# Matrices N(0, 1/fan_in), and embeddings at unit scale.
kind: fan_in
