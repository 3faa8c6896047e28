"""Process groups, point-to-point messages between ranks, and data-parallel gradient reduction."""
