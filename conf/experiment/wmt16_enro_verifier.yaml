# @package _global_
# The paper's verifier for English to Romanian.
defaults:
  - wmt14_ende_verifier
  - _self_
  - override /data: wmt16_enro

name: wmt16_enro_verifier
model:
  dropout: 0.3
  embedding_dropout: 0.3
trainer:
  max_steps: 30000
  val_check_interval: 1000
