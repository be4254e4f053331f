"""Drives stages, and saves what they make."""
