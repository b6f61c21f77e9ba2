# @package _global_
# The paper's verifier for Romanian to English.
defaults:
  - wmt16_enro_verifier
  - _self_
  - override /data: wmt16_roen

name: wmt16_roen_verifier
