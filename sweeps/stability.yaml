# As in Wortsman et al. 2023, decay does not grow with the rate, or it would itself steady the high rates.
# With stress=false, the arms are tuned and judged by their loss, or by metric=log_z.
question: What do QK-norm, soft-capping and z-loss change?
base: [optimizer.decay=independent]
arms:
  none: []
  qk_norm: [stability=qk_norm]
  attn_softcap: [stability=attn_softcap]
  z_loss: [stability=z_loss]
stress: true
