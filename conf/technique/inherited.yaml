# @package _global_
# The drafter shares its verifier's frozen encoder, starts from two of its decoder layers, and caches its prefix.
drafter:
  inherit: spaced
  like_verifier: true
model:
  decoder_layers: 2
  cached_prefix: true
  frozen_encoder: true
  activation: null
  positions: null
  max_positions: null
  scale_embedding: null
  copy_source: null
  positions_every_layer: null
masking:
  prefixes: 4
  decay: 0.8
