"""Estimates memory from a model's structure, and picks the fastest plan that fits."""
