"""Loaded models behind the stage contract."""
