# A norm before and after each branch, as in Gemma 2: x + norm(f(norm(x))).
kind: double
