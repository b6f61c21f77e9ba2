# A Spec-Drafter on its verifier's frozen encoder, with two of its decoder layers. It needs drafter.like_verifier.
defaults: [transformer]

block_size: 4
decoder_layers: 2
cached_prefix: true
frozen_encoder: true
dropout: 0.0
embedding_dropout: 0.0
