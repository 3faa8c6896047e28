"""Starting ranks, supervising them, forwarding signals, and reporting the first failure."""
