# @package _global_
# Llama 2 7B: llama1 with a larger epsilon. The 70B has GQA, and llama3 is the later style.
preset: llama
norm: {eps: 1e-5}
model: {ffn_ratio: 4.03125}
