# @package _global_
# The paper's table for German to English, on newstest2014.
defaults:
  - wmt14_ende_eval
  - _self_
  - override /data: wmt14_deen

name: wmt14_deen_eval
verifier:
  path: outputs/wmt14_deen_verifier/model
drafter:
  path: outputs/wmt14_deen_drafter/model
