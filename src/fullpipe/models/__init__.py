"""Everything about a model before it is cut into stages: its source, structure, weights and adapters."""
