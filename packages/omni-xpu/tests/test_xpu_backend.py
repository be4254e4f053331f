"""The probe on made-up hosts, and the platform against a stand-in. None of this is hardware."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from omni_core.api import OmniError
from omni_xpu import BACKEND
from support import made_up_host

XPU = {"torch": "2.14.0+xpu"}
WSL = {"/dev/dxg": ""}


def wsl_driver(name):
    return WSL | {f"/usr/lib/wsl/drivers/{name}.inf_amd64_59/libwsl_compute_helper.so": ""}


def card(vendor="0x8086", slot="0000:03:00.0"):
    device = "/sys/class/drm/renderD128/device"
    files = {f"{device}/vendor": f"{vendor}\n", f"{device}/uevent": f"PCI_SLOT_NAME={slot}\n"}
    return files | {"/dev/dri/renderD128": ""}


@pytest.mark.parametrize(
    ("files", "environment", "versions", "state", "reason"),
    [
        (card(vendor="0x10de"), {}, XPU, "absent", "no Intel GPU"),
        (card(), {}, XPU, "ready", "renderD128"),
        (card(), {}, {"torch": "2.14.0+cu130"}, "unready", "2.14.0+cu130"),
        (card(slot="0000:00:02.0"), {}, {"torch": "2.14.0"}, "absent", "integrated"),
        (card(slot="0000:00:02.0"), {}, XPU, "ready", "renderD128"),
        (card(), {}, {"torch": "2.14.0"}, "unready", "not an XPU build"),
        (WSL, {}, XPU, "ready", "/dev/dxg"),
        (wsl_driver("iigd_dch_d"), {}, {"torch": "2.14.0"}, "unready", "discrete"),
        (wsl_driver("iigd_dch"), {}, {"torch": "2.14.0"}, "absent", "no Intel GPU"),
    ],
)
def test_probe(tmp_path, files, environment, versions, state, reason):
    finding = BACKEND.probe(made_up_host(tmp_path, files, environment, **versions))
    assert ("absent" if not finding.present else "ready" if finding.ready else "unready") == state
    assert reason in finding.reason
    assert bool(finding.remedy) == (state != "ready")


def test_platform(monkeypatch):
    platform = BACKEND.factory()
    monkeypatch.setattr(torch.version, "xpu", None)
    with pytest.raises(OmniError, match="built without XPU"):
        platform.confirm()
    monkeypatch.setattr(torch.version, "xpu", "20260000")
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    with pytest.raises(OmniError, match="ZE_AFFINITY_MASK"):
        platform.confirm()


@pytest.mark.parametrize(
    ("properties", "free"),
    [({"is_integrated_gpu": False}, 13), ({"is_integrated_gpu": True}, 5), ({}, 5)],
)
def test_memory_is_estimated_where_the_driver_does_not_say(monkeypatch, properties, free):
    def mem_get_info():
        raise RuntimeError("The device doesn't support querying the available free memory.")

    device = SimpleNamespace(total_memory=16, **properties)
    monkeypatch.setattr(torch.xpu, "mem_get_info", mem_get_info)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda: device)
    monkeypatch.setattr(torch.xpu, "memory_reserved", lambda: 3)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5))
    assert BACKEND.factory().memory() == (free, 16)
