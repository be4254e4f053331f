"""Seeded models through `Omni`, on the GPU. test_cuda_models_simulated.py rehearses these."""

from contextlib import contextmanager

import pytest
import torch

from support.device_models import DeviceModelChecks, MemoryPeak


@pytest.mark.cuda
class TestOnHardware(DeviceModelChecks):
    platform = "cuda"
    is_rehearsal = False

    def kernel(self, work):
        return f"triton.{work}"

    @contextmanager
    def measuring_memory(self):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        peak, before = MemoryPeak(), torch.cuda.memory_allocated()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated() - before
