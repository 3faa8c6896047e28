"""Slices: a micro-batch passes through the pipeline in parts along the sequence, as in TeraPipe."""
