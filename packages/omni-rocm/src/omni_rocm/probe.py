"""Looks for an AMD GPU, and for a torch that can drive it."""

import re

from omni_core.plugin import Finding, Host

INSTALL_TORCH = "Install a ROCm build of torch: `uv pip install torch --torch-backend=auto`."
_NODES = "/sys/class/kfd/kfd/topology/nodes/*/properties"
# The graphics inside Ryzen processors, which count only beside a ROCm build of torch.
_INTEGRATED = {"gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103"}
_INTEGRATED_FAMILY = "gfx115"
# The library through which ROCm reaches a GPU under WSL, and a file of AMD's driver for Windows.
_WSL_BRIDGES = ("/opt/rocm*/lib/librocdxg.so*", "/usr/lib/librocdxg.so*")
_WSL_DRIVER = "/usr/lib/wsl/drivers/u[0-9]*/**/amdxc64.so"
_ABSENT = Finding(
    present=False,
    reason="there is no AMD GPU behind /dev/kfd",
    remedy="If this machine has an AMD GPU, install the amdgpu driver; in a container, pass "
    "--device /dev/kfd --device /dev/dri, or under WSL --device /dev/dxg.",
)


def probe(host: Host) -> Finding:
    """Returns whether this machine has AMD GPUs, and a torch that can drive them."""
    finding = _under_wsl(host) if host.glob("/dev/dxg") else _under_linux(host)
    # ROCR's list filters first. Then HIP's applies or, without it, CUDA's.
    runtime = "HIP" if "HIP_VISIBLE_DEVICES" in host.environment else "CUDA"
    for variable in ("ROCR_VISIBLE_DEVICES", f"{runtime}_VISIBLE_DEVICES"):
        if finding is not _ABSENT and host.environment.get(variable, "0").strip() in ("", "-1"):
            return Finding(
                present=False, reason=f"{variable} hides every GPU", remedy=f"Unset {variable}."
            )
    return finding


def _under_linux(host: Host) -> Finding:
    architectures = [name for path in host.glob(_NODES) if (name := _architecture(host.read(path)))]
    if not host.glob("/dev/kfd") or not architectures:
        return _ABSENT
    summary = f"found {', '.join(architectures)}"
    is_integrated = all(
        name in _INTEGRATED or name.startswith(_INTEGRATED_FAMILY) for name in architectures
    )
    if is_integrated and not host.torch_has("hip"):
        reason = f"{summary}, which is integrated, and torch is not a ROCm build"
        return Finding(present=False, reason=reason, remedy=INSTALL_TORCH)
    return _present(host, summary)


def _under_wsl(host: Host) -> Finding:
    """Judges by the software, since /dev/dxg does not say whose GPU it is, or of what kind."""
    if host.torch_has("hip") or any(map(host.glob, _WSL_BRIDGES)):
        return _present(host, "found /dev/dxg, and ROCm")
    if host.glob(_WSL_DRIVER):
        return Finding(
            present=False,
            uncertain=True,
            reason="Windows has a driver for an AMD GPU, which may be integrated, and torch is not "
            "a ROCm build",
            remedy="To use that GPU, install ROCm for WSL, and a ROCm build of torch.",
        )
    return _ABSENT


def _present(host: Host, summary: str) -> Finding:
    if host.torch_has("hip") is False:  # If that cannot be read, `confirm` decides.
        version = host.version("torch")
        torch = f"{version}, which is not a ROCm build" if version else "not installed"
        reason = f"{summary}, but torch is {torch}"
        return Finding(present=True, ready=False, reason=reason, remedy=INSTALL_TORCH)
    return Finding(present=True, reason=summary)


def _architecture(properties: str) -> str | None:
    """Returns a node's GPU architecture, such as gfx942 for 90402, or None for a processor."""
    match = re.search(r"^gfx_target_version (\d+)$", properties, re.MULTILINE)
    version = int(match[1]) if match else 0
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None
