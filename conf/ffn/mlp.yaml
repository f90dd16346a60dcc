# Two matrices around the activation, or three for a gated one.
kind: mlp
