question: From the 2017 transformer to today's, which changes carry the gain?
baseline: today
match: non_embedding  # so that the tied arms get no wider FFN for the head that they lack
arms:
  today: []
  post-norm: [norm_placement=post]
  LayerNorm and biases: [norm=layernorm, "model.bias=[ffn]"]
  ReLU: [activation=relu]
  sinusoidal: [position=sinusoidal]
  tied and Xavier: [init=xavier, model.tie_embeddings=true, model.scale_embeddings=true]
  all of 2017: [preset=transformer2017]
ladder:
  half width: [model.d_model*=0.5]
  usual width: [model.d_model*=1]
  1.5 times the width: [model.d_model*=1.5]
