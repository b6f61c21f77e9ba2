# @package _global_
# Train a drafter for t5-small on Multi30k's English captions in 30 minutes; task=evaluate then tests it.
defaults:
  - adapt
  - _self_

name: t5_small_multi30k_drafter
verifier:
  path: google-t5/t5-small
decoding:
  prefix: "translate English to German: "
data:
  valid: multi30k/val
  test: multi30k/test2016
adapt:
  sources: [multi30k/train.en]
evaluation:
  systems: [greedy, specdec]
