# @package _global_
# bart-large-cnn summarises news articles, drafting by copying from them.
defaults:
  - override /data: cnndm

name: bart_cnndm
task: evaluate
verifier:
  path: facebook/bart-large-cnn
drafter:
  path: copy
decoding:
  truncate: true
data:
  test: cnndm/test.first200.jsonl  # the start of the test split is all that this experiment reads
  valid: cnndm/validation.first1000.jsonl
  limit: 10
evaluation:
  metric: rouge
  num_beams: 4
  beta: 3
  tau: 1.0
