"""Saves and loads a model that is sharded over ranks, as checkpoints and as Hugging Face folders."""
