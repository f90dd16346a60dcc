# AdamW. Gains and biases are never decayed.
kind: adamw
lr: ???  # the peak rate, set by the size
weight_decay: ${usual_decay:${.decay}}  # 0.1 when coupled, 1e-4 when independent
decay: coupled  # weights shrink by lr * weight_decay a step; independent: by weight_decay at the peak
decay_embeddings: true
betas: [0.9, 0.95]
eps: 1e-8
