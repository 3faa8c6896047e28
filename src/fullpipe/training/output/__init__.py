"""The files that a training run writes, and the text that it prints."""
