# GELU in its tanh approximation, as in GPT-2.
kind: gelu_tanh
