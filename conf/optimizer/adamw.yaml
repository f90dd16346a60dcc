# AdamW. Gains and biases are never decayed.
kind: adamw
lr: ???  # the peak learning rate, set by the size
weight_decay: ${usual_decay:${.decay}}  # 0.1 when coupled, 1e-4 when independent
decay: coupled  # weights shrink by lr * weight_decay a step; independent: by weight_decay at the peak
decay_embeddings: true
# Multiples of lr, for the parameters of each role.
lr_factors: {hidden: 1.0, residual: 1.0, head: 1.0, tokens: 1.0, positions: 1.0, scores: 1.0, own: 1.0, own_decayed: 1.0}
betas: [0.9, 0.95]
eps: 1e-8
