# LayerNorm with a gain only.
kind: layernorm_no_bias
eps: 1e-5
