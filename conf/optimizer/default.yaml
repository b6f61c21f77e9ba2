# The one that optimisation.optimiser names.
_target_: specdec.training.optimisation.${optimisation.optimiser}
