# @package _global_
# The drafter's peak learning rate (for an experiment that trains one).
output_dir: outputs/${name}_learning_rate
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimisation.learning_rate: 5e-4,1e-3,2e-3,4e-3,8e-3
