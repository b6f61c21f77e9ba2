# @package _global_
# Distil the English-to-German verifier, and train the paper's Spec-Drafter.
defaults:
  - override /data: wmt14_ende
  - override /model: spec_drafter

name: wmt14_ende_drafter
task: train
verifier:
  path: outputs/wmt14_ende_verifier/model
data:
  batch_tokens: auto
optimisation:
  learning_rate: 5e-4
  warmup_steps: 10000
  betas: [0.9, 0.999]
  epsilon: 1e-6
  weight_decay: 0.01
  tokens_per_update: 131072
validation:
  keep_best: 10
export:
  average: 10
trainer:
  max_steps: 300000
  gradient_clip_val: 5.0
  val_check_interval: 2000
