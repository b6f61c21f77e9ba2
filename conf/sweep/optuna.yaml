# @package _global_
# Optuna's search of the drafter's learning rate and glancing (for an experiment that trains one).
defaults:
  - override /hydra/sweeper: optuna

output_dir: outputs/${name}_optuna
objective: valid/tokens_per_round
hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 24
    n_jobs: 1  # trials that are chosen together, for a launcher that runs them at once
    sampler:
      seed: 0  # the same command then chooses the same values, and so resumes
      n_startup_trials: 8
    params:
      optimisation.learning_rate: tag(log, interval(5e-4, 2e-2))
      masking.glance_start: interval(0.0, 0.7)
      masking.glance_end: interval(0.0, 0.4)
      masking.decay: interval(0.5, 1.0)
