# AdamW, fused where it can be.
_target_: specdec.training.optimisation.adamw
