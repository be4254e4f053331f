"""Looks for an NVIDIA GPU, and for a torch that can drive it."""

from omni_core.plugin import Finding, Host

VISIBILITY = "CUDA_VISIBLE_DEVICES"
INSTALL_TORCH = "Install a CUDA build of torch."
# WSL shares /dev/dxg among all vendors. A container there gets only the second of these.
_WSL_DRIVERS = ("/usr/lib/wsl/lib/libcuda.so*", "/usr/lib/wsl/drivers/nv*/libcuda.so*")


def probe(host: Host) -> Finding:
    """Returns whether this machine has NVIDIA GPUs, and a torch that can drive them."""
    devices = host.glob("/dev/nvidia[0-9]*")
    if host.glob("/dev/dxg") and any(map(host.glob, _WSL_DRIVERS)):
        devices.append("/dev/dxg")
    if not devices:
        return Finding(
            present=False,
            reason="there is no NVIDIA device file (/dev/nvidia0)",
            remedy="If this machine has an NVIDIA GPU, install its driver; in a container, pass "
            "--gpus all.",
        )
    # CUDA stops reading the list at its first invalid entry.
    if host.environment.get(VISIBILITY, "0").split(",")[0].strip() in ("", "-1", "NoDevFiles"):
        return Finding(
            present=False, reason=f"{VISIBILITY} hides every GPU", remedy=f"Unset {VISIBILITY}."
        )
    summary = f"found {', '.join(devices)}"
    if host.torch_has("cuda") is False:  # If that cannot be read, `confirm` decides.
        version = host.version("torch")
        torch = f"{version}, which is not a CUDA build" if version else "not installed"
        reason = f"{summary}, but torch is {torch}"
        return Finding(present=True, ready=False, reason=reason, remedy=INSTALL_TORCH)
    return Finding(present=True, reason=summary)
