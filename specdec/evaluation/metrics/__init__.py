"""Metrics: the protocol, the built-in ones, and what they need to know of a language."""
