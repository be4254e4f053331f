"""Patches that run a stock block's work through omni's operators."""
