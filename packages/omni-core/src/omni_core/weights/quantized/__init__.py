"""Layers whose weights are quantized, and the making of such weights."""
