"""Sweeps: running each job apart from the others, and comparing them."""
