"""Checks a platform's streams, events and pinned memory, by offloading a model with them."""

import copy
from typing import Any

import torch

from omni_core.integrations.optimize import optimize
from omni_core.kernels.selection import difference
from omni_core.testing.pipelines import PIPELINES
from omni_core.testing.subject import Subject, expect


def check(mode: str, subject: Subject) -> str:
    torch.default_generator.manual_seed(0)
    pipeline, name = PIPELINES["flux"](), subject.record.name

    def run(model: Any) -> torch.Tensor:
        return pipeline.call(model, lambda x: x.to(subject.device))

    offloaded = optimize(copy.deepcopy(pipeline.model.eval()), platform=name, offload=mode)
    expected = run(optimize(pipeline.model.to(subject.device), platform=name))
    for _ in range(3):  # Only later calls find their first block prefetched.
        wrong = difference(run(offloaded), expected)
        expect(not wrong, f"it differs from the resident model: {wrong}")
    return "equal to resident"
