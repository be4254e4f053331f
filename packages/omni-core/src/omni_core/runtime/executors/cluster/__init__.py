"""Runs replicas as Ray actors. Only `connection`, `layout` and `attachments` import without Ray."""
