"""Runs VAEs on a platform's kernels, and in tiles or bands when memory is short."""
