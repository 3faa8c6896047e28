"""Learns where a model can be cut into stages and sharded, by running its forward without weights."""
