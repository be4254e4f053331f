"""Looks for an Intel GPU, and for a torch that can drive it."""

from omni_core.plugin import Finding, Host

INSTALL_TORCH = "Install an XPU build of torch: `uv pip install torch --torch-backend=xpu`."
_INTEL = "0x8086"
_INTEGRATED = "PCI_SLOT_NAME=0000:00:02.0"
# Windows' driver for discrete cards. That of integrated graphics is iigd_dch, with no _d.
_WSL_DISCRETE_DRIVER = "/usr/lib/wsl/drivers/iigd_dch_d.*/libwsl_compute_helper.so"
_ABSENT = Finding(
    present=False,
    reason="there is no Intel GPU in /dev/dri",
    remedy="If this machine has an Intel GPU, install its driver; in a container, pass "
    "--device /dev/dri, or under WSL --device /dev/dxg -v /usr/lib/wsl:/usr/lib/wsl.",
)


def probe(host: Host) -> Finding:
    """Returns whether this machine has Intel GPUs, and a torch that can drive them."""
    return _under_wsl(host) if host.glob("/dev/dxg") else _under_linux(host)


def _under_linux(host: Host) -> Finding:
    # A container sees every card in /sys, but only its own in /dev.
    nodes = {
        path: f"/sys/class/drm/{path.rpartition('/')[2]}/device"
        for path in host.glob("/dev/dri/renderD*")
    }
    cards = {path: card for path, card in nodes.items() if host.read(f"{card}/vendor") == _INTEL}
    if not cards:
        return _ABSENT
    summary = f"found {', '.join(cards)}"
    is_integrated = all(_INTEGRATED in host.read(f"{card}/uevent") for card in cards.values())
    if is_integrated and not host.torch_has("xpu"):
        reason = f"{summary}, which is integrated, and torch is not an XPU build"
        return Finding(present=False, reason=reason, remedy=INSTALL_TORCH)
    return _present(host, summary)


def _under_wsl(host: Host) -> Finding:
    """Judges by the software, since /dev/dxg does not say whose GPU it is."""
    if host.torch_has("xpu"):
        return _present(host, "found /dev/dxg, and an XPU build of torch")
    if host.glob(_WSL_DISCRETE_DRIVER):
        return _present(host, "found /dev/dxg, and Windows' driver for Intel's discrete GPUs")
    return _ABSENT


def _present(host: Host, summary: str) -> Finding:
    if host.torch_has("xpu") is False:  # If that cannot be read, `confirm` decides.
        version = host.version("torch")
        torch = f"{version}, which is not an XPU build" if version else "not installed"
        reason = f"{summary}, but torch is {torch}"
        return Finding(present=True, ready=False, reason=reason, remedy=INSTALL_TORCH)
    return Finding(present=True, reason=summary)
