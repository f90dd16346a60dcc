# RoPE's whole range of frequencies on a fraction of each head, as in GPT-NeoX.
kind: partial_rope
theta: 1e4
pairing: half  # half pairs i with i + d/2; adjacent pairs 2i with 2i + 1
fraction: 0.25
