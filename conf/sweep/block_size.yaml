# @package _global_
# Strict decoding at each block size (for an experiment that evaluates).
output_dir: outputs/${name}_block_size
evaluation:
  split: valid
  systems: [greedy, specdec]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      decoding.block_size: 1,2,3,5,7,10
