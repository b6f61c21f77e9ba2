# @package _global_
# Distil the Multi30k verifier, and train its Spec-Drafter.
defaults:
  - override /data: multi30k_ende
  - override /model: inherited

name: multi30k_ende_drafter
task: train
verifier:
  path: outputs/multi30k_ende_verifier/model
drafter:
  inherit: spaced
  like_verifier: true
model:
  block_size: 7
distill:
  recombined: 2
masking:
  prefixes: 4
  glance_start: 0.0
  glance_end: 0.0
  decay: 0.8
soft_targets:
  enabled: true
  regression: 5.0
  candidates: 640
data:
  batch_tokens: 800
optimisation:
  optimiser: soap
  learning_rate: 8e-3
  warmup_steps: 30
  schedule: linear
trainer:
  max_steps: 2400
  val_check_interval: 800
