# @package _global_
# The drafter's recipe, whole and without each of its parts, at an equal budget.
output_dir: outputs/${name}_ablation
distill:
  recombined: 0  # spliced sources have no references, so only the distilled jobs could use them
masking:  # the paper's, so that there is glancing to take away from a recipe that has none
  glance_start: 0.5
  glance_end: 0.3
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ablation: full,no_glancing,no_distillation,encoder_only,no_inheritance
