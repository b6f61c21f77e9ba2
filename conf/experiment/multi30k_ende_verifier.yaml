# @package _global_
# Train a small English-to-German Transformer on Multi30k.
defaults:
  - override /data: multi30k_ende
  - override /model: small

name: multi30k_ende_verifier
task: train
model:
  dropout: 0.1
optimisation:
  optimiser: muon
  learning_rate: 5e-3
  warmup_steps: 100
  schedule: linear
  weight_decay: 0.1
trainer:
  max_steps: 3300
  val_check_interval: 1100
