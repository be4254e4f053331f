import sys

import pytest
import torch

from omni_cpu import _native, quota
from support import made_up_host, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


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


def test_without_openmp_the_kernels_have_a_pool_that_sleeps_and_survives_a_fork():
    output = python("""
import os, sys, time
import numpy as np
from omni_cpu import _native
assert "torch" not in sys.modules

def threads():
    return len(os.listdir("/proc/self/task"))

def is_right():
    x = np.random.rand(256, 1024).astype(np.float32)
    y = np.zeros_like(x)
    _native.rms_norm("portable", 3, None, y.__dlpack__(), x.__dlpack__(), None, 0.0)
    return np.allclose(y, x / np.sqrt((x * x).mean(1, keepdims=True)), atol=1e-5)

def is_asleep(thread):
    return open(f"/proc/self/task/{thread}/stat").read().rpartition(")")[2].split()[0] == "S"

before = set(os.listdir("/proc/self/task"))
assert is_right() and is_right()
workers = set(os.listdir("/proc/self/task")) - before
while not all(map(is_asleep, workers)):
    time.sleep(0.01)
assert is_right()
if (child := os.fork()) == 0:
    os._exit(0 if is_right() and threads() == 3 else 1)
print(len(workers), "libgomp" in open("/proc/self/maps").read(), os.waitpid(child, 0)[1])
""")
    assert output.split() == ["2", "False", "0"]


def test_a_tape_runs_on_several_threads_and_again_after_one_of_its_calls_fails():
    tape, x, y = _native.Tape(), torch.rand(256, 1024), torch.zeros(256, 1024)
    _native.rms_norm("portable", 3, tape, y.__dlpack__(), x.__dlpack__(), None, 0.0)
    position = torch.tensor([16], dtype=torch.int32)
    tokens = [torch.zeros(1, 1, 16) for _ in range(4)]
    caches = [torch.zeros(1, 1, 16, 16) for _ in range(2)]
    tables = [torch.zeros(shape, dtype=torch.int32) for shape in ((1, 1), (1,))]
    capsules = [tensor.__dlpack__() for tensor in (*tokens, *caches, *tables, position)]
    _native.attend_paged("portable", 3, tape, *capsules, 1.0, 0)
    with pytest.raises(ValueError, match="outside the table"):
        tape.replay(3)
    position.zero_()
    x.normal_()
    tape.replay(3)
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, (1024,), eps=0.0))


V2 = {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/app/cpu.max": "max 100000"}
V1 = {"proc/self/cgroup": "4:cpu,cpuacct:/docker/a", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "50000"}
LIMITED = V2 | {"sys/fs/cgroup/pod/cpu.max": "450000 100000"}


@pytest.mark.parametrize(
    ("files", "environment", "threads", "expected"),
    [
        (V2, {}, 32, 32),
        (LIMITED, {}, 32, 4),
        (LIMITED, {}, 64, 4),
        (LIMITED | {"sys/fs/cgroup/pod/app/cpu.max": "50000 100000"}, {}, 32, 1),
        (V2 | {"sys/fs/cgroup/cpu.max": "4800000 100000"}, {}, 32, 32),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000"}, {}, 32, 2),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, {}, 32, 32),
        (LIMITED, {"OMP_NUM_THREADS": "32"}, 32, 32),
        (LIMITED, {}, 12, 12),  # Only torch.set_num_threads gives this count.
    ],
)
def test_a_cpu_quota_lowers_torchs_own_choice_of_threads(
    files, environment, threads, expected, tmp_path, monkeypatch
):
    """The machine is a stand-in, with 32 cores and 64 hardware threads."""
    counts = [threads]
    monkeypatch.setattr(quota.os, "cpu_count", lambda: 64)
    monkeypatch.setattr(quota.os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(quota.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    quota.keep_within_quota(made_up_host(tmp_path, files, environment))
    assert counts[-1] == expected
