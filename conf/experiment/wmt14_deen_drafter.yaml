# @package _global_
# Distil the verifier for German to English, and train the paper's Spec-Drafter.
defaults:
  - wmt14_ende_drafter
  - _self_
  - override /data: wmt14_deen

name: wmt14_deen_drafter
verifier:
  path: outputs/wmt14_deen_verifier/model
