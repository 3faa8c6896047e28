"""Tensor parallelism: collectives around layers that hold slices of their weights."""
