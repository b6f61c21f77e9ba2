"""Checkpoints in and out: the Hub, folders, and fairseq's files."""
