# A letter for each layer, tiled: G global, L windowed, C chunked, and in lower case with no positions.
kind: custom
layers: GLLL
window: ${window_if_used:${.layers},${part:${train.seq_len},4}}  # a quarter of the context, or null with no L or C
