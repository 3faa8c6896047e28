"""The inference engine: continuous batching over a paged KV cache, with several batches in flight in the pipeline."""
