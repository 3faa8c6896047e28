"""FSDP: weights that each replica holds a shard of."""
