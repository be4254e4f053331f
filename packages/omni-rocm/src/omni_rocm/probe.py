"""Looks for an AMD GPU, and for a torch that can drive it."""

import re

from omni_core.plugin import Finding, Host

INSTALL_TORCH = "Install a ROCm build of torch: `uv pip install torch --torch-backend=auto`."
_NODES = "/sys/class/kfd/kfd/topology/nodes/*/properties"
# The graphics inside Ryzen processors, which count only beside a ROCm build of torch.
_INTEGRATED = {"gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103"}
_INTEGRATED_FAMILY = "gfx115"


def probe(host: Host) -> Finding:
    """Returns whether this machine has AMD GPUs, and a torch that can drive them."""
    architectures = [name for path in host.glob(_NODES) if (name := _architecture(host.read(path)))]
    if not host.glob("/dev/kfd") or not architectures:
        return Finding(
            present=False,
            reason="there is no AMD GPU behind /dev/kfd",
            remedy="If this machine has an AMD GPU, install the amdgpu driver; in a container, "
            "pass --device /dev/kfd --device /dev/dri.",
        )
    # ROCR's list filters first. Then HIP's applies or, without it, CUDA's.
    runtime = "HIP" if "HIP_VISIBLE_DEVICES" in host.environment else "CUDA"
    for variable in ("ROCR_VISIBLE_DEVICES", f"{runtime}_VISIBLE_DEVICES"):
        if host.environment.get(variable, "0").strip() in ("", "-1"):
            return Finding(
                present=False, reason=f"{variable} hides every GPU", remedy=f"Unset {variable}."
            )
    summary = f"found {', '.join(architectures)}"
    torch_version = host.version("torch")
    build = (torch_version or "").partition("+")[2]
    if build.startswith("rocm"):
        return Finding(present=True, reason=summary)
    if all(name in _INTEGRATED or name.startswith(_INTEGRATED_FAMILY) for name in architectures):
        reason = f"{summary}, which is integrated, and torch is not a ROCm build"
        return Finding(present=False, reason=reason, remedy=INSTALL_TORCH)
    if torch_version is None or build.startswith(("cpu", "cu", "xpu")):
        reason = f"{summary}, but torch is {torch_version or 'not installed'}"
        return Finding(present=True, ready=False, reason=reason, remedy=INSTALL_TORCH)
    return Finding(present=True, reason=summary)  # Built from source, perhaps. `confirm` decides.


def _architecture(properties: str) -> str | None:
    """Returns a node's GPU architecture, such as gfx942 for 90402, or None for a processor."""
    match = re.search(r"^gfx_target_version (\d+)$", properties, re.MULTILINE)
    version = int(match[1]) if match else 0
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None
