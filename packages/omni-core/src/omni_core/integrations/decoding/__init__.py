"""Runs a stock causal language model on several sequences at once."""
