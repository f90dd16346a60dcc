# Divide by the root mean square, then a gain.
kind: rmsnorm
eps: 1e-6
