# @package _global_
# No preset: the first option of each group.
preset: none
