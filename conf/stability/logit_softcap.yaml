# cap * tanh(logit / cap) on the output logits.
logit_softcap:
  cap: 30.0
