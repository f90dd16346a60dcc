# LayerNorm with neither gain nor bias, as in OLMo.
kind: nonparametric
eps: 1e-5
