"""Our own x86 kernels: a whole stack of layers in one call. The PyTorch modules are their specification."""
