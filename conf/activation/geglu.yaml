# Gated: gelu(xW) * xV.
kind: geglu
tanh: false  # true takes the tanh approximation of GELU
