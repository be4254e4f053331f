"""Connects omni's operators and features to stock diffusers and transformers classes."""
