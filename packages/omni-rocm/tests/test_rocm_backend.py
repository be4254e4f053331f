"""The probe on made-up hosts, and the platform against a stand-in. None of this is hardware."""

from types import SimpleNamespace

import pytest
import torch

from omni_core.api import OmniError
from omni_rocm import BACKEND
from support import made_up_host, torch_build

ROCM = {"torch": "2.14.0+rocm7.2"}
WSL = {"/dev/dxg": ""}


def machine(*targets):
    nodes = "/sys/class/kfd/kfd/topology/nodes"
    properties = (f"simd_count 8\ngfx_target_version {target}\n" for target in (0, *targets))
    return {"/dev/kfd": ""} | {f"{nodes}/{i}/properties": p for i, p in enumerate(properties)}


@pytest.mark.parametrize(
    ("files", "environment", "versions", "state", "reason"),
    [
        (machine(), {}, ROCM, "absent", "no AMD GPU"),
        (machine(90402, 90010, 110000), {}, ROCM, "ready", "gfx942, gfx90a, gfx1100"),
        (machine(90402), {"ROCR_VISIBLE_DEVICES": ""}, ROCM, "absent", "ROCR_VISIBLE_DEVICES"),
        (machine(90402), {"CUDA_VISIBLE_DEVICES": "-1"}, ROCM, "absent", "CUDA_VISIBLE_DEVICES"),
        (
            machine(90402),
            {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "0"},
            ROCM,
            "ready",
            "gfx942",
        ),
        (machine(90402), {}, {"torch": "2.14.0+cpu"}, "unready", "2.14.0+cpu"),
        (machine(110003), {}, {"torch": "2.14.0"}, "absent", "integrated"),
        (machine(110501), {}, ROCM, "ready", "gfx1151"),
        (machine(110000), {}, {"torch": "2.14.0"}, "unready", "not a ROCm build"),
        (machine(110501) | torch_build("hip"), {}, {"torch": "2.9.0+git1c57"}, "ready", "gfx1151"),
        (WSL, {}, ROCM, "ready", "/dev/dxg"),
        (WSL, {"HIP_VISIBLE_DEVICES": ""}, ROCM, "absent", "HIP_VISIBLE_DEVICES"),
        (WSL, {}, {"torch": "2.14.0"}, "absent", "no AMD GPU"),
        (WSL | {"/opt/rocm/lib/librocdxg.so": ""}, {}, {"torch": "2.14.0"}, "unready", "/dev/dxg"),
    ],
)
def test_probe(tmp_path, files, environment, versions, state, reason):
    finding = BACKEND.probe(made_up_host(tmp_path, files, environment, **versions))
    assert ("absent" if not finding.present else "ready" if finding.ready else "unready") == state
    assert reason in finding.reason
    assert bool(finding.remedy) == (state != "ready")


def test_platform(monkeypatch):
    platform = BACKEND.factory()
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(OmniError, match="built without ROCm"):
        platform.confirm()
    properties = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert (platform.device().type, platform.architecture()) == ("cuda", "gfx942")
