# `ratio` layers of another mixer, then one of the attention group's.
kind: hybrid
mixer: {kind: mamba2}  # any option of the attention group: pattern.mixer=kda pattern.mixer.key_dim=16
ratio: 3
mixer_layers: null  # in place of the ratio: the layers that get the mixer, from 0
