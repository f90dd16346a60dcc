# max(x, 0).
kind: relu
