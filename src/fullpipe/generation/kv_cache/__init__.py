"""The paged KV cache: its blocks, tensors and size, and the two kinds of forward pass that use it."""
