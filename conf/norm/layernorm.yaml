# Subtract the mean, divide by the standard deviation, then a gain and a bias.
kind: layernorm
eps: 1e-5
