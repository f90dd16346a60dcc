# x above 0, else exp(x) - 1.
kind: elu
