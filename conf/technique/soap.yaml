# @package _global_
# SOAP for the layers' matrices, in place of Adam.
optimisation:
  optimiser: soap
