"""The search for an order of ops on one placement."""
