"""Strategies for where weights live."""
