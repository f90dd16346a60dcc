# x + f(x).
kind: plain
