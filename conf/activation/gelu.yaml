# GELU, exact.
kind: gelu
