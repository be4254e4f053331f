"""Reads LoRA files, and turns them into edits of weights."""
