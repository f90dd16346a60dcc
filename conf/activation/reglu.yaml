# Gated: relu(xW) * xV.
kind: reglu
