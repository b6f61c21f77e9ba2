# @package _global_
# Time and score the toy pair.
defaults:
  - override /data: toy

name: toy_eval
task: evaluate
verifier:
  path: outputs/toy_verifier/model
drafter:
  path: outputs/toy_drafter/model
decoding:
  block_size: 5
evaluation:
  systems: [greedy, beam, specdec, specdec_relaxed, drafter_only]
