"""A training job's data, from its options to each step's micro-batches."""
