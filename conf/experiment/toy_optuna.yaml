# @package _global_
# Search the toy drafter's recipe with Optuna. It needs the extra `optuna`.
defaults:
  - toy_drafter
  - /sweep/optuna
  - _self_

name: toy_optuna
output_dir: outputs/toy_optuna
trainer:
  max_steps: 100
hydra:
  sweeper:
    n_trials: 8
    sampler:
      n_startup_trials: 4
