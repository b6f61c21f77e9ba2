"""The kinds of input that `task=generate` reads, each with the way that it is written back with its outputs."""
