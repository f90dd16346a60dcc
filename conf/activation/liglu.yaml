# Gated, bilinear: xW * xV.
kind: liglu
