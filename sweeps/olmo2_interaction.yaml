question: Do output norm and QK-norm help more together than apart?
factorial:
  norm_placement: [pre, output]
  stability: [none, qk_norm]
