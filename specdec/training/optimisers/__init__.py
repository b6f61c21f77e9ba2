"""Optimisers that treat a layer's matrix as a whole."""
