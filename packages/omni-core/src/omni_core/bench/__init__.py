"""Measures omni beside its peers, interleaved in one run.

`suite.py` defines what a suite is, and `registry.py` lists omni's own and the families'.
"""
