"""Looks for an NVIDIA GPU, and for a torch that can drive it."""

from omni_core.plugin import Finding, Host

VISIBILITY = "CUDA_VISIBLE_DEVICES"
INSTALL_TORCH = "Install a CUDA build of torch."


def probe(host: Host) -> Finding:
    """Returns whether this machine has NVIDIA GPUs, and a torch that can drive them."""
    devices = host.glob("/dev/nvidia[0-9]*")
    if host.glob("/usr/lib/wsl/lib/libcuda.so*"):  # WSL shares one node among all vendors.
        devices += host.glob("/dev/dxg")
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
    torch_version = host.version("torch")
    if torch_version is None or torch_version.partition("+")[2].startswith(("cpu", "rocm", "xpu")):
        reason = f"{summary}, but torch is {torch_version or 'not installed'}"
        return Finding(present=True, ready=False, reason=reason, remedy=INSTALL_TORCH)
    return Finding(present=True, reason=summary)
