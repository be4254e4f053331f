"""Measures omni beside its peers, interleaved in one run.

`suite.py` defines what a suite is, and `registry.py` lists omni's own and the families'.

- A contender is one way to do the timed work: omni, or a peer such as eager torch or OpenVINO.
- Stock code is a model's usual library, such as diffusers, without omni.
- A workload is a model that a family supplies to a suite which has none built in.
- A result is void if omni's output was wrong, since its time then means nothing.
"""
