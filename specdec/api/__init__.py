"""The Python interface: `load`, the `Decoder` that it returns, and its results."""
