"""Stages in real worker processes, and in Ray's actors."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from omni_core.api import InputError, OmniError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.reference_backend import REFERENCE
from omni_core.runtime.executors.placement import place_workers, visible_cores
from support import python
from support.cluster import reserved, stored
from support.runtime import WORKER, eventually, extras, is_gone, on_both, replicas, say


def segments(pid="self"):
    found = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if "memfd:omni" in str(link.readlink()):
                found.add(link.stat().st_ino)
    return found


@on_both
def test_tensors_cross_workers_in_shared_memory_that_is_reused_and_released(start, on_ray):
    omni = start({"kind": "tensors", **WORKER}, {"kind": "double", **WORKER}, max_queued_chunks=2)
    pids = [replicas(omni, stage)[0]["pid"] for stage in (0, 1)]
    kept = omni.generate("x", repeat=50)[0].tensors  # More than a process may borrow.
    for number, chunk in enumerate(kept):
        assert torch.equal(chunk.tensors["large"], torch.full((256, 512), 2.0 * number).bfloat16())
        assert chunk.tensors["small"] == 2 * number
    if on_ray:
        eventually(lambda: not stored())
    else:
        assert 0 < len(segments(pids[0])) < 10
        assert segments(pids[0]) & segments(pids[1]), "the reader maps the writer's own memory"
    omni.close()
    assert kept[3].tensors["large"][0, 0] == 6
    del kept, chunk
    gc.collect()
    assert not segments()
    assert eventually(lambda: all(map(is_gone, pids))) if on_ray else all(map(is_gone, pids))


@on_both
def test_replicas_have_their_own_cores_and_the_least_loaded_is_chosen(start, tmp_path, on_ray):
    omni = start({"num_replicas": 2, "devices": "0,1", "max_num_seqs": 4, "env": {"GREETING": 1}})
    pids = [replica["pid"] for replica in replicas(omni)]
    if not on_ray:  # Ray counts cores, and does not name them.
        masks = [psutil.Process(pid).cpu_affinity() for pid in pids]
        assert masks == [[core] for core in visible_cores()[:2]]
    assert {"threads": 1, "GREETING": "1"}.items() <= omni.status()["stages"][0][
        "effective"
    ].items()
    with ThreadPoolExecutor(1) as threads:
        held = threads.submit(say, omni, f"0:wait={tmp_path}/go 0:pid")
        eventually(lambda: sum(replica["load"] for replica in replicas(omni)))
        others = {say(omni, "0:pid")[0] for _ in range(4)}
        (tmp_path / "go").touch()
    assert sorted([held.result()[1], *others]) == sorted(map(str, pids))
    with pytest.raises(InputError, match="cannot be sent to a worker"):
        omni.generate("x", repeat=lambda: 1)

    os.kill(pids[0], signal.SIGKILL)
    eventually(lambda: replicas(omni)[0]["pid"] != pids[0])
    assert say(omni, "0:pid") == [str(pids[1])]
    assert omni.status()["healthy"]


@on_both
def test_a_middle_worker_that_raises_exits_or_hangs(start, tmp_path, on_ray):
    limits = {"step_timeout": 3, "heartbeat_timeout": 5, "max_restarts": 1, "breaker_cooldown": 999}
    threads = torch.get_num_threads()
    omni = start({}, {**WORKER, **limits, **extras(mark="a")}, {})
    shares = [stage["effective"]["threads"] for stage in omni.status()["stages"][:2]]
    assert on_ray or shares == [max(threads // 2, 1)] * 2
    with pytest.raises(OmniError, match=r"Stage 1 .* ZeroDivisionError: it broke"):
        omni.generate("x 1:raise")
    with pytest.raises(InputError, match="That word is bad"):
        omni.generate("1:reject")
    stream = omni.stream(f"x 1:wait={tmp_path}/never y")
    next(stream)
    stream.close()
    (replica,) = replicas(omni, 1)
    assert (bool(replica.pop("pid")), bool(replica.pop("node", None))) == (True, on_ray)
    assert replica == {"state": "ready", "devices": [], "load": 0, "restarts": 0}

    stream = omni.stream(f"x 1:hang={tmp_path}/go 1:exit")
    next(stream)
    (tmp_path / "go").touch()
    ending = "its Ray actor on 127.0.0.1 was lost" if on_ray else "exited with code 3"
    with pytest.raises(OmniError, match=f"Stage 1 .* {ending}"):
        list(stream)
    assert not omni.status()["healthy"]
    assert say(omni, "x") == ["xa"]

    os.kill(stopped := replicas(omni, 1)[0]["pid"], signal.SIGSTOP)
    with pytest.raises(OmniError, match=r"Stage 1 .* (no heartbeat|made nothing)"):
        omni.generate("x")
    eventually(lambda: is_gone(stopped))

    with pytest.raises(OmniError, match=r"Stage 1 .* made nothing for 3 s"):
        omni.generate(f"1:hang={tmp_path}/never")
    eventually(lambda: replicas(omni, 1)[0]["state"] == "down")
    with pytest.raises(OmniError, match="past its restarts"):
        omni.generate("x")
    omni.close()
    assert torch.get_num_threads() == threads


@on_both
def test_a_failed_start_leaves_no_process(start, tmp_path, on_ray):
    before = psutil.Process().children()
    with pytest.raises(OmniError, match=r"Stage 0 .* could not start: .*its weights are gone"):
        start({**WORKER, **extras(broken_while=str(tmp_path))}, WORKER)
    assert set(psutil.Process().children()) <= set(before)
    eventually(lambda: not (on_ray and reserved()))


PARENT = """
import sys
from omni_core import Omni
omni = Omni(deploy=sys.argv[1])
print(*(stage["replicas"][0]["pid"] for stage in omni.status()["stages"]))
for chunk in omni.stream("busy 1:hang=/nowhere"):
    print(chunk.text, flush=True)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@on_both
def test_no_worker_outlives_its_parent_idle_or_busy(deploy_file, number, on_ray):
    command = [sys.executable, "-c", PARENT, deploy_file(WORKER, WORKER)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as parent:
        try:
            pids = list(map(int, parent.stdout.readline().split()))
            assert parent.stdout.readline().strip() == "busy"
            os.kill(pids[1], signal.SIGSTOP)  # It can do nothing for itself.
        finally:
            parent.send_signal(number)
    eventually(lambda: all(map(is_gone, pids)) and not (on_ray and reserved()))


def test_a_worker_has_its_devices_before_torch_is_imported(monkeypatch):
    assert (
        python("import sys, omni_core.runtime.executors.worker; print('torch' in sys.modules)")
        == "False\n"
    )
    backend = replace(REFERENCE, device_type="test", visibility_variable="TEST_DEVICES")
    stage = StageConfig(replicas=((0, 1), (2, 3)), in_process=False)
    monkeypatch.setenv("TEST_DEVICES", "4, 5,GPU-a,7")
    placements, _ = place_workers([stage], backend, threads=8)
    assert [worker.environment["TEST_DEVICES"] for worker in placements.values()] == [
        "4,5",
        "GPU-a,7",
    ]
    assert {worker.environment["OMP_NUM_THREADS"] for worker in placements.values()} == {"4"}
