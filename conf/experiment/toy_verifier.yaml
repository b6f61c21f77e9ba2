# @package _global_
# Train a tiny verifier on a generated task, offline.
defaults:
  - override /data: toy
  - override /model: tiny

name: toy_verifier
task: train
optimisation:
  optimiser: muon
  learning_rate: 1e-2
  warmup_steps: 20
  schedule: linear
trainer:
  max_steps: 300
  val_check_interval: 100
  precision: 32  # matrices this small gain nothing from fewer bits
