"""Divides one diffusion pipeline among several ranks."""
