"""Attention that is given the boundaries of packed documents in place of a mask."""
