"""Attention over the KV cache: kernels that read it through the block tables, and a fallback that gathers it."""
