"""The implementation of `fullpipe check`, which compares a pipeline with the unsplit model on a tiny copy."""
