question: Does weight decay help more when the rate decays than when it is constant?
factorial:
  optimizer.weight_decay: [0, 0.1]
  schedule: [cosine, constant]
