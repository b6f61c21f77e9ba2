# @package _global_
# Distil the Multi30k verifier, and train its Spec-Drafter.
defaults:
  - override /data: multi30k_ende
  - override /model: small

name: multi30k_ende_drafter
task: train
verifier:
  path: outputs/multi30k_ende_verifier/model
drafter:
  inherit: all
model:
  block_size: 10
  block_positions: true
  shifted: true
  embedding_dropout: 0.0
distill:
  recombined: 4
masking:
  prefixes: 4
  glance_start: 0.3
  glance_end: 0.0
  decay: 0.7
data:
  batch_tokens: 600
optimisation:
  optimiser: muon
  learning_rate: 3e-3
  warmup_steps: 50
  schedule: linear
trainer:
  max_steps: 4500
