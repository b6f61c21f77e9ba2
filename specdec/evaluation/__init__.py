"""Scores, timing and the report."""
