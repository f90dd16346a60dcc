# cap * tanh(score / cap) on the attention scores.
attn_softcap:
  cap: 50.0
