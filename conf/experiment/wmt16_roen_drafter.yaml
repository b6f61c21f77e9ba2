# @package _global_
# Distil the verifier for Romanian to English, and train the paper's Spec-Drafter.
defaults:
  - wmt16_enro_drafter
  - _self_
  - override /data: wmt16_roen

name: wmt16_roen_drafter
verifier:
  path: outputs/wmt16_roen_verifier/model
