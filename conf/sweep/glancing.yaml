# @package _global_
# The glancing ratio at the first update × at the last (for an experiment that trains a drafter).
output_dir: outputs/${name}_glancing
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      masking.glance_start: 0.3,0.5
      masking.glance_end: 0,0.1,0.3
