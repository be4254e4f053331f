"""Looks for an Intel GPU, and for a torch that can drive it."""

from omni_core.plugin import Finding, Host

INSTALL_TORCH = "Install an XPU build of torch: `uv pip install torch --torch-backend=xpu`."
_INTEL = "0x8086"
_INTEGRATED = "PCI_SLOT_NAME=0000:00:02.0"


def probe(host: Host) -> Finding:
    """Returns whether this machine has Intel GPUs, and a torch that can drive them."""
    # A container sees every card in /sys, but only its own in /dev.
    nodes = {
        path: f"/sys/class/drm/{path.rpartition('/')[2]}/device"
        for path in host.glob("/dev/dri/renderD*")
    }
    cards = {path: card for path, card in nodes.items() if host.read(f"{card}/vendor") == _INTEL}
    if not cards:
        return Finding(
            present=False,
            reason="there is no Intel GPU in /dev/dri",
            remedy="If this machine has an Intel GPU, install its driver; in a container, pass "
            "--device /dev/dri.",
        )
    summary = f"found {', '.join(cards)}"
    torch_version = host.version("torch")
    build = (torch_version or "").partition("+")[2]
    if build.startswith("xpu"):
        return Finding(present=True, reason=summary)
    if all(_INTEGRATED in host.read(f"{card}/uevent") for card in cards.values()):
        reason = f"{summary}, which is integrated, and torch is not an XPU build"
        return Finding(present=False, reason=reason, remedy=INSTALL_TORCH)
    if torch_version is None or build.startswith(("cpu", "cu", "rocm")):
        reason = f"{summary}, but torch is {torch_version or 'not installed'}"
        return Finding(present=True, ready=False, reason=reason, remedy=INSTALL_TORCH)
    return Finding(present=True, reason=summary)  # Built from source, perhaps. `confirm` decides.
