"""Replicas as Ray actors. Only `connection` and `layout` can be imported without Ray."""
