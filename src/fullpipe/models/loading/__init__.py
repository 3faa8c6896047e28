"""Finds a model's config and weights, and reads only the weights that a rank needs."""
