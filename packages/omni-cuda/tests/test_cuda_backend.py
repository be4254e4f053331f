"""The probe on made-up hosts, and the platform against a stand-in. None of this is hardware."""

import pytest
import torch

from omni_core.api import OmniError
from omni_cuda import BACKEND
from support import made_up_host, torch_build

GPU = {"/dev/nvidiactl": "", "/dev/nvidia3": ""}
WSL = {"/dev/dxg": "", "/usr/lib/wsl/lib/libcuda.so.1": ""}
WSL_CONTAINER = {"/dev/dxg": "", "/usr/lib/wsl/drivers/nv_dispi.inf_amd64_7c/libcuda.so.1.1": ""}
TORCH = {"torch": "2.14.0"}


@pytest.mark.parametrize(
    ("files", "environment", "versions", "state", "reason"),
    [
        ({"/dev/nvidiactl": "", "/dev/dxg": ""}, {}, TORCH, "absent", "no NVIDIA device"),
        (GPU, {}, TORCH, "ready", "/dev/nvidia3"),
        (WSL, {"CUDA_VISIBLE_DEVICES": "0,-1"}, {"torch": "2.11.0+cu130"}, "ready", "/dev/dxg"),
        (WSL_CONTAINER, {}, TORCH, "ready", "/dev/dxg"),
        (WSL_CONTAINER, {}, {"torch": "2.14.0+cpu"}, "unready", "not a CUDA build"),
        (GPU | torch_build(None), {}, TORCH, "unready", "not a CUDA build"),  # As conda's can be.
        (GPU, {}, {}, "unready", "torch is not installed"),
        (GPU, {"CUDA_VISIBLE_DEVICES": ""}, TORCH, "absent", "hides every GPU"),
        (GPU, {"CUDA_VISIBLE_DEVICES": "-1"}, TORCH, "absent", "hides every GPU"),
        (GPU, {}, {"torch": "2.14.0+rocm7.2"}, "unready", "2.14.0+rocm7.2"),
    ],
)
def test_probe(tmp_path, files, environment, versions, state, reason):
    finding = BACKEND.probe(made_up_host(tmp_path, files, environment, **versions))
    assert ("absent" if not finding.present else "ready" if finding.ready else "unready") == state
    assert reason in finding.reason
    assert bool(finding.remedy) == (state != "ready")


def test_platform(monkeypatch):
    platform = BACKEND.factory()
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(OmniError, match="built without CUDA"):
        platform.confirm()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(OmniError, match=r"driver supports CUDA 13\.0"):
        platform.confirm()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    assert platform.architecture() == "sm_90"
