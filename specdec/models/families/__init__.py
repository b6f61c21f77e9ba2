"""Hugging Face model families. Each picks an `Architecture` and maps weight names."""
