# @package _global_
# Distil the toy verifier, and train its Spec-Drafter.
defaults:
  - toy_verifier
  - _self_

name: toy_drafter
verifier:
  path: outputs/toy_verifier/model
model:
  block_size: 5
  block_positions: true
masking:
  prefixes: 2
