defaults: [small]

width: 64
heads: 4
feed_forward: 128
encoder_layers: 2
decoder_layers: 2
embedding_dropout: 0.0
