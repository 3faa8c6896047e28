"""Trees of tokens. A prefix that rows share is a node with several children, and a slice is a node with one.

`sharer.py` and `slicer.py` each cut a batch into pieces. `units.py` links those, and `carry.py` runs the result.
"""
