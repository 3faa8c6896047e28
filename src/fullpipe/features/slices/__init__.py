"""Slices: a micro-batch passes the pipeline in parts along the sequence."""
