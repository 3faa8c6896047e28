"""Cuts a model into pipeline stages, and runs one stage forward and backward."""
