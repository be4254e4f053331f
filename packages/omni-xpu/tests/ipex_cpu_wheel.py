"""Stands in for an Intel GPU on torch 2.8, with the real CPU build of IPEX."""

from contextlib import contextmanager

from omni_xpu.platform import XpuPlatform
from support import stand_ins


@contextmanager
def stand_in():
    yield stand_ins.on_the_host(XpuPlatform, "IPEX's CPU wheel")
