# @package _global_
# Train the paper's Spec-Drafter for t5-small, on its translations of English news, in two hours of a core.
# task=evaluate then tests it.
defaults:
  - override /model: inherited
  - override /optimizer: soap

name: t5_small_news_spec_drafter
task: train
verifier:
  path: google-t5/t5-small
drafter:
  path: ${output_dir}/model
  inherit: spaced
  like_verifier: true
decoding:
  prefix: "translate English to German: "
data:
  train: wmt14-en-de/other-years/*
  valid: wmt14-en-de/newstest2013
  test: wmt14-en-de/newstest2014
  batch_tokens: 900
  max_length: 128
distill:
  precision: auto
  batch_size: 64
masking:
  prefixes: 8
  glance_start: 0.0
  glance_end: 0.0
  decay: 0.8
soft_targets:
  enabled: true
  regression: 5.0
  candidates: 1024
optimizer:
  relative: true
optimisation:
  learning_rate: 3e-3
  warmup_steps: 20
  schedule: linear
  weight_decay: 0.0
trainer:
  max_steps: 2600
  val_check_interval: 650
  limit_val_batches: 1
evaluation:
  systems: [greedy, beam, specdec, specdec_relaxed]
  beta: 3
  tau: 1.0
