"""Which backend is chosen on made-up hosts that have several vendors' files, and what is said."""

import pytest
import torch

from omni_core.plugin import Host, OmniError
from omni_core.plugin.choice import choose, missing_backends, notices
from omni_core.plugin.discovery import discover
from support import made_up_host

NVIDIA = {"/dev/nvidia0": ""}
RADEON = {
    "/dev/kfd": "",
    "/sys/class/kfd/kfd/topology/nodes/1/properties": "gfx_target_version 110000",
}
ARC = {
    "/dev/dri/renderD129": "",
    "/sys/class/drm/renderD129/device/vendor": "0x8086",
    "/sys/class/drm/renderD129/device/uevent": "PCI_SLOT_NAME=0000:03:00.0",
}
DXG = {"/dev/dxg": "", "/usr/lib/wsl/lib/libdxcore.so": ""}
STORE = "/usr/lib/wsl/drivers"
WINDOWS_DRIVERS = {
    "cuda": {f"{STORE}/nv_dispsi.inf_amd64_7c/libcuda.so.1.1": ""},
    "rocm": {f"{STORE}/u0420529.inf_amd64_94/B026079/amdxc64.so": ""},
    "xpu": {f"{STORE}/iigd_dch_d.inf_amd64_59/libwsl_compute_helper.so": ""},
}
INTEL_GRAPHICS = {f"{STORE}/iigd_dch.inf_amd64_90/libwsl_compute_helper.so": ""}
BUILDS = {"cuda": "2.14.0", "rocm": "2.14.0+rocm7.2", "xpu": "2.14.0+xpu"}


def outcome(host):
    candidates = discover(host)
    return choose(candidates, host, None).name, notices(candidates, host)


def test_torchs_build_is_read_from_the_real_package():
    for runtime in ("cuda", "hip", "xpu"):
        assert Host().torch_has(runtime) is (getattr(torch.version, runtime) is not None)
    assert Host().torch_has("no_such_runtime") is None


@pytest.mark.parametrize(("other", "backend"), [(RADEON, "rocm"), (ARC, "xpu")])
def test_torch_with_no_suffix_is_not_taken_for_every_vendors(tmp_path, other, backend):
    name, (notice,) = outcome(made_up_host(tmp_path, NVIDIA | other, torch="2.14.0"))
    assert name == "cuda"
    assert f"Backend {backend!r}" in notice


@pytest.mark.parametrize("backend", BUILDS)
def test_under_wsl_the_drivers_and_torch_say_whose_gpu_it_is(tmp_path, backend):
    files = DXG | INTEL_GRAPHICS | WINDOWS_DRIVERS[backend]
    host = made_up_host(tmp_path, files, torch=BUILDS[backend])
    assert outcome(host) == (backend, [])
    (hint,) = missing_backends([], host)
    assert f"omni-core[{backend}]" in hint


@pytest.mark.parametrize("backend", ["cuda", "xpu"])
def test_under_wsl_a_card_without_its_torch_is_an_error(tmp_path, backend):
    host = made_up_host(tmp_path, DXG | WINDOWS_DRIVERS[backend], torch="2.14.0+cpu")
    with pytest.raises(OmniError, match=f"Backend {backend!r}.*build of torch"):
        outcome(host)


def test_under_wsl_amd_graphics_that_may_be_integrated_get_a_notice(tmp_path):
    files = DXG | WINDOWS_DRIVERS["rocm"]
    name, (notice,) = outcome(made_up_host(tmp_path / "alone", files, torch="2.14.0"))
    assert name == "cpu"
    assert "install ROCm for WSL" in notice
    beside = made_up_host(tmp_path / "beside", files | WINDOWS_DRIVERS["cuda"], torch="2.14.0")
    assert outcome(beside) == ("cuda", [])


@pytest.mark.parametrize("files", [DXG | INTEL_GRAPHICS, WINDOWS_DRIVERS["cuda"]])
def test_neither_the_device_nor_a_driver_alone_is_a_gpu(tmp_path, files):
    host = made_up_host(tmp_path, files, torch="2.14.0")
    assert outcome(host) == ("cpu", [])
    assert missing_backends([], host) == []
