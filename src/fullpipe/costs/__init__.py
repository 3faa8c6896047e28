"""The cost model: hardware, a model's measured profile, and the time that work takes there. Imports no torch."""
