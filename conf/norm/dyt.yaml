# Dynamic tanh: gain * tanh(alpha x) + bias, with no statistics.
kind: dyt
alpha: 0.5  # at the start; it is trained
