# @package _global_
# For less noise between paired runs: a long warmup, a decay to zero, and a weight decay that forgets the first weights.
defaults:
  - override /schedule: linear
  - _self_

recipe: quiet
init: {by_position: true}
schedule: {warmup: 0.4}
optimizer: {weight_decay: 1.0}
