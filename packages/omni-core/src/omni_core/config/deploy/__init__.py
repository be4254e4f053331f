"""Reads deploy files, and resolves them into the stages of a deployment."""
