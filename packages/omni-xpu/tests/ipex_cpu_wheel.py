"""Stands in for an Intel GPU on torch 2.8, with the real CPU build of IPEX."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from omni_xpu.platform import XpuPlatform
from support import stand_ins


@contextmanager
def stand_in():
    properties = SimpleNamespace(has_bfloat16_conversions=True)
    with mock.patch.object(torch.xpu, "get_device_properties", return_value=properties):
        yield stand_ins.on_the_host(XpuPlatform, "IPEX's CPU wheel")
