"""The LM head and its cross entropy, computed in chunks so that the full logits never exist."""
