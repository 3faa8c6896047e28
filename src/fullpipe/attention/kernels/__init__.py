"""Causal attention within documents, on any device, with no length x length tensor."""

from fullpipe.attention.kernels.arguments import Documents
from fullpipe.attention.kernels.function import attend
from fullpipe.attention.kernels.prefix import KVChunk, Link, PrefixAttention, Span

__all__ = ["Documents", "KVChunk", "Link", "PrefixAttention", "Span", "attend"]
