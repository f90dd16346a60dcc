# The model's norm on queries and keys, before RoPE.
qk_norm:
  scope: head  # or whole: over the whole projection, as in OLMo 2
