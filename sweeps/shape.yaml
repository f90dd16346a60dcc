question: At equal parameters, how much do the FFN ratio, the head dimension and the aspect ratio matter?
arms:
  usual: []
  FFN ratio 2: [model.ffn_ratio=2]
  FFN ratio 8: [model.ffn_ratio=8]
  half the head dimension: [model.n_heads*=2]
  twice the head dimension: [model.n_heads*=0.5]
  shallow and wide: [model.n_layers*=0.5, model.d_model*=1.5, model.n_heads*=1.5]
  deep and narrow: [model.n_layers*=2, model.d_model*=0.75, model.n_heads*=0.75]
