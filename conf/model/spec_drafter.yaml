# The paper's released Spec-Drafter.
defaults: [transformer]

block_size: 25
activation: gelu
positions: learned
max_positions: 1000
scale_embedding: false
copy_source: true
positions_every_layer: true
