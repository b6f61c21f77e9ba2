# @package _global_
# The paper's table for CNN/DailyMail.
defaults:
  - override /data: cnndm

name: cnndm_eval
task: evaluate
verifier:
  path: outputs/cnndm_verifier/model
drafter:
  path: outputs/cnndm_drafter/model
decoding:
  block_size: 25
  truncate: true
evaluation:
  systems: [greedy, beam, specdec, specdec_relaxed, drafter_only]
  metric: rouge
  num_beams: 4
  all_scores: true
