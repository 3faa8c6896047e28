"""Frozen linear layers with 4-bit weights, through bitsandbytes."""
