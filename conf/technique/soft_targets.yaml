# @package _global_
# The drafter learns the verifier's distribution, over a sample of the vocabulary for each batch.
soft_targets:
  enabled: true
  candidates: 8192
