# The last `stride` tokens and every `stride`-th before them (Child et al.).
kind: strided
stride: ${root:${train.seq_len}}  # the square root of the context
