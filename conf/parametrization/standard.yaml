# One learning rate for every weight, and no multipliers.
kind: standard
