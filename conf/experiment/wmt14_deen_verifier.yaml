# @package _global_
# The paper's verifier for German to English.
defaults:
  - wmt14_ende_verifier
  - _self_
  - override /data: wmt14_deen

name: wmt14_deen_verifier
