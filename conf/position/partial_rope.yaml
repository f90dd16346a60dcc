# RoPE's whole range of frequencies on a fraction of each head, as in GPT-NeoX.
defaults: [rope, _self_]
kind: partial_rope
fraction: 0.25
