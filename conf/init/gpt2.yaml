# Everything N(0, std^2), with the residual projections divided by sqrt(2 * layers).
kind: gpt2
std: 0.02
