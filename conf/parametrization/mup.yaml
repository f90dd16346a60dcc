# muP: the base model's best learning rate stays the best as the model widens.
kind: mup
base_width: 128  # size=tiny is the base model
base_head_dim: 32
