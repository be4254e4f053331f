"""Looks for an Ascend NPU, and for the software that drives it."""

from omni_core.plugin import Finding, Host

VISIBILITY = "ASCEND_RT_VISIBLE_DEVICES"
INSTALL = "Install CANN, a CPU build of torch, and the torch-npu of the same version."


def probe(host: Host) -> Finding:
    """Returns whether this machine has Ascend NPUs, and a torch that can drive them."""
    devices = host.glob("/dev/davinci[0-9]*")
    if not devices:
        return Finding(
            present=False,
            reason="there is no Ascend device file (/dev/davinci0)",
            remedy="If this machine has an Ascend NPU, install its driver; in a container, pass "
            "--device /dev/davinci0 --device /dev/davinci_manager.",
        )
    if host.environment.get(VISIBILITY, "0").strip() in ("", "-1"):
        return Finding(
            present=False, reason=f"{VISIBILITY} hides every NPU", remedy=f"Unset {VISIBILITY}."
        )
    summary = f"found {', '.join(devices)}"
    torch_version, torch_npu_version = host.version("torch"), host.version("torch-npu")
    if torch_version is None or torch_npu_version is None:
        reason = f"{summary}, but {'torch-npu' if torch_version else 'torch'} is not installed"
    elif torch_version.split(".")[:2] != torch_npu_version.split(".")[:2]:
        reason = f"{summary}, but torch-npu {torch_npu_version} is not for torch {torch_version}"
    else:
        return Finding(present=True, reason=summary)
    return Finding(present=True, ready=False, reason=reason, remedy=INSTALL)
