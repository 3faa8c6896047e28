"""Grammar masks for structured output, which llguidance computes in worker processes that a time limit can kill."""
