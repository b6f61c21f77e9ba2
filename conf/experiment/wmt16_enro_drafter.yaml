# @package _global_
# Distil the verifier for English to Romanian, and train the paper's Spec-Drafter.
defaults:
  - wmt14_ende_drafter
  - _self_
  - override /data: wmt16_enro

name: wmt16_enro_drafter
verifier:
  path: outputs/wmt16_enro_verifier/model
model:
  dropout: 0.2
  embedding_dropout: 0.2
optimisation:
  learning_rate: 1e-3
  warmup_steps: 4000
  tokens_per_update: 65536
trainer:
  max_steps: 50000
  val_check_interval: 1000
