"""Serves the Responses API, on the same stages as chat."""
