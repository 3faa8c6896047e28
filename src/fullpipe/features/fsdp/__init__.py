"""FSDP: each data-parallel replica holds a shard of every weight."""
