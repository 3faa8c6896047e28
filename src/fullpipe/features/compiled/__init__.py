"""Fuses the kernels of a block with torch.compile: its norms, rotary embedding, gated activation and residual adds."""
