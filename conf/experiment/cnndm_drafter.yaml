# @package _global_
# Distil the CNN/DailyMail verifier, and train a Spec-Drafter on BART's vocabulary.
defaults:
  - wmt14_ende_drafter
  - _self_
  - override /data: cnndm

name: cnndm_drafter
verifier:
  path: outputs/cnndm_verifier/model
drafter:
  inherit: nothing  # BART-base is wider than the drafter
model:
  max_positions: 1024
distill:
  batch_size: 64
  shard_size: 1024
data:
  limit: 1000  # validation examples
validation:
  batch_size: 16
trainer:
  max_steps: 100000
