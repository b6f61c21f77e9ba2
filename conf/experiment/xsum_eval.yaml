# @package _global_
# The paper's table for XSum.
defaults:
  - cnndm_eval
  - _self_
  - override /data: xsum

name: xsum_eval
verifier:
  path: outputs/xsum_verifier/model
drafter:
  path: outputs/xsum_drafter/model
