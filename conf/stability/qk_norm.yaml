# The model's norm on queries and keys, before RoPE.
qk_norm:
  scope: head  # one gain for all heads; each_head: a gain for each; whole: over the whole projection, as in OLMo 2
