# @package _global_
# The paper's table for English to German, on newstest2014.
defaults:
  - override /data: wmt14_ende

name: wmt14_ende_eval
task: evaluate
verifier:
  path: outputs/wmt14_ende_verifier/model
drafter:
  path: outputs/wmt14_ende_drafter/model
decoding:
  block_size: 25
  max_new_tokens: 200
evaluation:
  systems: [greedy, beam, specdec, specdec_relaxed, drafter_only]
  all_scores: true
