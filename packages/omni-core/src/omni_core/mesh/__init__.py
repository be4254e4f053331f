"""Lets processes work together: the ranks of one model, and a worker and its parent."""
