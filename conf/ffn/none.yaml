# No FFN: each layer is its mixer alone, as in Mamba.
kind: none
