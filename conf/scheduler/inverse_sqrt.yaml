# A warm-up, then the inverse square root of the update's number.
_target_: specdec.training.optimisation.inverse_sqrt
