# CompleteP: muP, and the best learning rate also stays as the model deepens.
kind: completep
base_width: 128  # size=tiny is the base model
base_head_dim: 32
base_depth: 4
