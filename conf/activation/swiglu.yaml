# Gated: swish(xW) * xV.
kind: swiglu
