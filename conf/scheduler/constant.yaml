# A warm-up, then the peak rate.
_target_: specdec.training.optimisation.constant
