# @package _global_
# The paper's table for Romanian to English, on newstest2016.
defaults:
  - wmt14_ende_eval
  - _self_
  - override /data: wmt16_roen

name: wmt16_roen_eval
verifier:
  path: outputs/wmt16_roen_verifier/model
drafter:
  path: outputs/wmt16_roen_drafter/model
