# Both branches on the same input, with one fused input projection.
kind: parallel
shared_norm: true  # false gives each branch its own input norm, as in GPT-NeoX
