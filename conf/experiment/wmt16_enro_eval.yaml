# @package _global_
# The paper's table for English to Romanian, on newstest2016.
defaults:
  - wmt14_ende_eval
  - _self_
  - override /data: wmt16_enro

name: wmt16_enro_eval
verifier:
  path: outputs/wmt16_enro_verifier/model
drafter:
  path: outputs/wmt16_enro_drafter/model
