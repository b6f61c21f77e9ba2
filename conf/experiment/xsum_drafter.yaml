# @package _global_
# Distil the XSum verifier, and train a Spec-Drafter on BART's vocabulary.
defaults:
  - cnndm_drafter
  - _self_
  - override /data: xsum

name: xsum_drafter
verifier:
  path: outputs/xsum_verifier/model
