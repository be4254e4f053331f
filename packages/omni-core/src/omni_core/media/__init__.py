"""Reads and writes images, audio and video."""
