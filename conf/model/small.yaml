# About 3 million weights: right for tens of thousands of sentences on a CPU.
defaults: [transformer]

width: 192
heads: 6
feed_forward: 512
encoder_layers: 3
decoder_layers: 3
pre_norm: true
dropout: 0.0
