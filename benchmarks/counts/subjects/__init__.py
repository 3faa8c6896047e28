"""Each module here has a `count()` that yields figures. It uses CUDA only within `NullGpus.run`."""
