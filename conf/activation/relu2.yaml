# max(x, 0) squared, as in Primer.
kind: relu2
