"""Temporary, until bench/load.py imports from `omni_core.mesh.shared_memory`."""

from omni_core.mesh.shared_memory import REST_SECONDS as REST_SECONDS
