# No positions beyond what the causal mask gives (NoPE).
kind: none
