# @package _global_
# The paper's English-to-German verifier: Transformer base.
defaults:
  - override /data: wmt14_ende

name: wmt14_ende_verifier
task: train
data:
  batch_tokens: auto
optimisation:
  learning_rate: 7e-4
  warmup_steps: 4000
  betas: [0.9, 0.98]
  weight_decay: 1e-5
  tokens_per_update: 32768
validation:
  num_beams: 5
  keep_best: 10
export:
  average: 10
trainer:
  max_steps: 100000
  gradient_clip_val: 3.0
  val_check_interval: 2000
