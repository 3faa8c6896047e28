"""Devices, links and clusters, and the units that people give them in."""
