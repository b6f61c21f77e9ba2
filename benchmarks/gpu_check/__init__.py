"""Check and time specdec on a GPU, in under 9 minutes. It needs only PyTorch and Lightning, and no network."""
