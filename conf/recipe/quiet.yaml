# @package _global_
# For less noise between paired runs: the rate decays to zero, and matrices of different shapes share their overlap.
defaults:
  - override /schedule: linear
  - _self_

recipe: quiet
init: {by_position: true}
