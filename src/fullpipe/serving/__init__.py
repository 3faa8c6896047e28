"""The commands `fullpipe generate` and `fullpipe serve`, on top of the inference engine."""
