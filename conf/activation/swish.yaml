# x * sigmoid(x), also called SiLU.
kind: swish
