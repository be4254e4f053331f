"""Measures free memory, and keeps host tensors in files or out of the heap."""
