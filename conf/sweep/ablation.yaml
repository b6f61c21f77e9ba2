# @package _global_
# The drafter's recipe, whole and without each of its parts, at an equal budget.
output_dir: outputs/${name}_ablation
distill:
  recombined: 0  # spliced sources have no references, so only the distilled jobs could use them
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ablation: full,no_glancing,no_distillation,encoder_only,no_inheritance
