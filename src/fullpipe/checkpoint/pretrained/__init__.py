"""Writes Hugging Face folders that plain transformers and peft load, from a pipeline or from a checkpoint."""
