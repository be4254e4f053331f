"""Holds the connectors that omni brings, which carry large chunks between machines."""
