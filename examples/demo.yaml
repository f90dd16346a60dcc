question: Do rotary positions beat learned ones, once each has its own learning rate?
base: [model.d_model=64, model.n_layers=2, model.n_heads=2, train.steps=200, optimizer.lr=1.6e-2]
arms:
  learned: [position=learned]
  rope: [position=rope]
