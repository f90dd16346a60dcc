# Rotary positions on queries and keys, in every layer.
kind: rope
theta: 1e4
pairing: half  # half pairs i with i + d/2; adjacent pairs 2i with 2i + 1
