"""Turns data files and hub datasets into batches of tokens."""
