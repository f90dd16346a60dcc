question: What do RMSNorm and dropping the biases change?
arms:
  LayerNorm with biases: [norm=layernorm, model.bias=true]
  LayerNorm with no biases: [norm=layernorm_no_bias]
  RMSNorm with no biases: [norm=rmsnorm]
