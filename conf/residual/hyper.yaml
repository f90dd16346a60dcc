# Hyper-connections (mHC): several streams, mixed by a doubly stochastic matrix.
kind: hyper
streams: 4
iterations: 20  # of Sinkhorn's scaling
