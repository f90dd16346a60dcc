# @package _global_
# Training as the other groups set it.
recipe: standard
