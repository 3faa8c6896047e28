"""A running rank: micro-batching, the one executor, the weights and the training loop."""
