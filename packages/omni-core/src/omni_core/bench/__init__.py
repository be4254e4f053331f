"""Measures omni beside its peers, interleaved in one run."""
