"""Runs every pipeline class of diffusers through `Omni`, against stock. See `case.py`."""
