"""Kernel selection, and the pure-torch reference that every selection ends in."""
