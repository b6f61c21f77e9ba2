"""Networks, the key-value cache, linear kernels and checkpoints. Tensors in, tensors out."""
