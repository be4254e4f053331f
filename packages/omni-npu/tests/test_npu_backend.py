"""The probe on made-up hosts, and the platform against a stand-in. None of this is hardware."""

import sys
from types import SimpleNamespace

import pytest
import torch

from omni_core.api import OmniError
from omni_npu import BACKEND
from support import made_up_host

NPU = {"/dev/davinci_manager": "", "/dev/davinci4": ""}
STACK = {"torch": "2.14.0+cpu", "torch_npu": "2.14.0.post1"}


@pytest.mark.parametrize(
    ("files", "environment", "versions", "state", "reason"),
    [
        ({"/dev/davinci_manager": ""}, {}, STACK, "absent", "no Ascend device"),
        (NPU, {}, STACK, "ready", "/dev/davinci4"),
        (NPU, {"ASCEND_RT_VISIBLE_DEVICES": ""}, STACK, "absent", "hides every NPU"),
        (NPU, {}, {"torch": "2.14.0"}, "unready", "torch-npu is not installed"),
        (NPU, {}, STACK | {"torch": "2.13.0"}, "unready", "is not for torch 2.13.0"),
    ],
)
def test_probe(tmp_path, files, environment, versions, state, reason):
    finding = BACKEND.probe(made_up_host(tmp_path, files, environment, **versions))
    assert ("absent" if not finding.present else "ready" if finding.ready else "unready") == state
    assert reason in finding.reason
    assert bool(finding.remedy) == (state != "ready")


def test_platform(monkeypatch):
    platform = BACKEND.factory()
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(OmniError, match=r"torch_npu does not load.*CANN"):
        platform.confirm()
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace())
    npu = SimpleNamespace(is_available=lambda: False, get_device_name=lambda: "Ascend910B3")
    monkeypatch.setattr(torch, "get_device_module", {"npu": npu}.get)
    with pytest.raises(OmniError, match=r"npu-smi.* ascending order"):
        platform.confirm()
    assert platform.architecture() == "Ascend910B3"
