# @package _global_
# No token of a block is revealed in training.
masking:
  glance_start: 0
  glance_end: 0
