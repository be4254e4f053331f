"""Turns texts into vectors, with the models that sentence-transformers runs."""
