# @package _global_
# Time and score the Multi30k pair on test2016.
defaults:
  - override /data: multi30k_ende

name: multi30k_ende_eval
task: evaluate
verifier:
  path: outputs/multi30k_ende_verifier/model
drafter:
  path: outputs/multi30k_ende_drafter/model
decoding:
  block_size: 7
evaluation:
  systems: [greedy, beam, specdec, specdec_relaxed, drafter_only]
  beta: 5
  tau: 0.5
