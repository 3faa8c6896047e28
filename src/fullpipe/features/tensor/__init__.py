"""Tensor parallelism as in Megatron: column-parallel and row-parallel layers, and sequence parallelism."""
