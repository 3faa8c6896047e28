"""Reads the records of data files and hub datasets."""
