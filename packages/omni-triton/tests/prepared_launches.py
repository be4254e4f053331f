"""Prints what reaches Triton's launcher with no device, from its own path and the prepared one."""

import json

import torch
import triton

from omni_core import api
from omni_triton import dry_run

launches = []


def recording_launcher(source, metadata):
    def record(*arguments):
        grid, values = arguments[:3], arguments[9:]
        values = [str(x.dtype) if isinstance(x, torch.Tensor) else x for x in values]
        launches.append([metadata.hash, grid, values])

    return record


def calls():
    """They have the same sizes and strides, and differ only in what else Triton specializes on."""
    table, weight = torch.empty(1, 4, 16), torch.empty(16)
    huge = torch.empty(2**29)  # 2 GiB, whose pages are never touched.
    for flat, gain in (
        (torch.empty(128), weight),
        (torch.empty(129)[1:], weight),
        (torch.empty(128, dtype=torch.float16), weight),
        (torch.empty(128), None),
        (huge[:128], weight),
    ):
        yield api.Rope(input=flat.view(1, 4, 2, 16), cos=table, sin=table, epsilon=0.1, weight=gain)


def main():
    dry_run.kernels()
    triton.runtime.driver.active.launcher_cls = recording_launcher
    from omni_triton import rope

    bound = []
    rope._rope.add_pre_run_hook(lambda *_, **__: bound.append(len(launches)))
    for call in [*calls(), *calls()]:
        rope.rope(call)
    print(json.dumps({"launches": launches, "bound": bound}))


if __name__ == "__main__":
    main()
