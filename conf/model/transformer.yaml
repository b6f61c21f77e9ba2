# The paper's verifier. `null` takes Transformer base's value from specdec/models/architecture.py.
width: null
heads: null
feed_forward: null
encoder_layers: null
decoder_layers: null
activation: null
pre_norm: null
positions: null
max_positions: null
scale_embedding: null
dropout: null
embedding_dropout: null
block_size: null
copy_source: null
positions_every_layer: null
block_positions: null
shifted: null
