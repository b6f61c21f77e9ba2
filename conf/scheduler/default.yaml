# The one that optimisation.schedule names.
_target_: specdec.training.optimisation.${optimisation.schedule}
