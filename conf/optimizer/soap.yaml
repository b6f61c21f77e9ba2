# SOAP for the layers' matrices, and AdamW for the rest.
_target_: specdec.training.optimisation.soap
