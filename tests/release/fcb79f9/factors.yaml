question: Do output norm and QK-norm interact?
factorial:
  norm_placement: [pre, output]
  stability: [none, qk_norm]
tune: {optimizer.lr: [1e-2, 6e-2, 3.6e-1]}
tune_extensions: 0
match: none
seeds: 2
