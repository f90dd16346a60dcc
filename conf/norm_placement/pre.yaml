# A norm before each branch: x + f(norm(x)).
kind: pre
