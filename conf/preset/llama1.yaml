# @package _global_
# LLaMA 7B. Its FFN keeps its ratio, and is not rounded up to a multiple of 256.
preset: llama1
model: {ffn_ratio: 4.03125}
