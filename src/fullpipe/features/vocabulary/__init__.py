"""Vocabulary parallelism (Yeung et al., 2024): each pipeline rank holds a shard of the embedding and of the head."""
