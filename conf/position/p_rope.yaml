# Only the fastest fraction of RoPE's frequencies, as in Gemma 4.
kind: p_rope
theta: 1e4
pairing: half  # half pairs i with i + d/2; adjacent pairs 2i with 2i + 1
fraction: 0.25
