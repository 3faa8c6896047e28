"""Offload to host memory: activations between their forward and backward, and the optimizer."""
