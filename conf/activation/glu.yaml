# Gated: sigmoid(xW) * xV.
kind: glu
