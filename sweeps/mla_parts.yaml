# By default MLA's latent is a quarter of the model's width, and its rotary part is half a head.
question: Does MLA lose to multi-head attention because of its rank, or because of its small rotary part?
arms:
  mla: [attention=mla]
  mla at full rank: [attention=mla, attention.kv_rank*=4]
  mla with a wide rotary part: [attention=mla, attention.rope_dim=32]
  mha with half a rotary head: [position=partial_rope, position.fraction=0.5]
  mha: [attention=mha]
