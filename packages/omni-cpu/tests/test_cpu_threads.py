import sys

import pytest

from support import python


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_use_torchs_threads():
    output = python("""
import os, torch
from omni_core import attend
torch.set_num_threads(3)
q = torch.randn(1, 512, 8, 64).exp()
before = len(os.listdir("/proc/self/task"))
attend(q, q, q, kernel="cpu.attention")
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
print(len(os.listdir("/proc/self/task")) - before, len(runtimes))
""")
    assert output.split() == ["0", "1"]
