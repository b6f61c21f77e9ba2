# @package _global_
# The targets are the references, not the verifier's outputs.
distill:
  enabled: false
soft_targets:
  enabled: false
