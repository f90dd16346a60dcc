# Everything N(0, std^2), with the residual projections divided by sqrt(2 * layers).
kind: gpt2
std: 0.02
by_position: false  # matrices of different shapes start alike where they overlap
zero_outputs: false  # the matrices that write to the stream start at zero
