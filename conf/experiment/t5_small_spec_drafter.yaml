# @package _global_
# Train the paper's Spec-Drafter for t5-small, on its translations of Multi30k's captions.
defaults:
  - t5_small_news_spec_drafter
  - _self_

name: t5_small_spec_drafter
data:
  train: multi30k/train
  valid: multi30k/val
  test: multi30k/test2016
model:
  block_size: 5
masking:
  prefixes: 4
evaluation:
  systems: [greedy, specdec]
