"""The API server: its process, routes and quotas, and its client of the engine."""
