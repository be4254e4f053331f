"""Runs diffusers' step caches, which skip denoiser blocks at some steps."""
