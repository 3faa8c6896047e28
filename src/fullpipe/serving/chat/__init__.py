"""A model's chat markup: how messages become a prompt, and how an answer becomes a message."""
