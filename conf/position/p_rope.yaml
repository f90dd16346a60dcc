# Only the fastest fraction of RoPE's frequencies, as in Gemma 4.
defaults: [rope, _self_]
kind: p_rope
fraction: 0.25
