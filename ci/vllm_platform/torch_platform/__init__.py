"""Lets vLLM's official wheel, which has no CPU kernels, generate on a CPU in tests."""


def register():
    return "torch_platform.platform.TorchPlatform"
