# A warm-up, then down to zero at the last update.
_target_: specdec.training.optimisation.linear
