# A norm after each branch only, as in OLMo 2: x + norm(f(x)).
kind: output
