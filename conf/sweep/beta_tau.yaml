# @package _global_
# Relaxed decoding over β × τ (for an experiment that evaluates).
output_dir: outputs/${name}_beta_tau
evaluation:
  split: valid
  systems: [greedy, specdec_relaxed]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      evaluation.beta: 2,3,5
      evaluation.tau: 0.5,1,2,3
