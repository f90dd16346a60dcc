question: Does the baseline differ from itself on other seeds?
noise_floor: 3
