"""The implementation of `fullpipe train`: its options, data, training loop and output."""
