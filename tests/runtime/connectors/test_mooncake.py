"""The Mooncake connector on the makers' wheel, over TCP. ci/mooncake runs this file."""

import gc
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from omni_core import Omni
from omni_core.api import Audio, InputError, OmniError, Tensors, Text, Video
from omni_core.config.deploy.resolved import ConnectorConfig
from omni_core.runtime.connectors.mooncake_pool import SlotPool
from omni_core.runtime.stage_loading import open_connector
from support.runtime import WORKER, eventually, replicas, say

pytestmark = pytest.mark.mooncake

NAME = "MooncakeTransferEngineConnector"
MIB = 2**20
SENDER = """
import pickle, sys, torch
from omni_core.api import Tensors
from omni_core.runtime.connectors.mooncake import MooncakeConnector

sender = MooncakeConnector({})
chunks = [Tensors(sample=0, tensors={"x": torch.full((2**18,), float(i))}) for i in range(4)]
pickle.dump([sender.put(chunk) for chunk in chunks], sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def only_loopback():
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert interfaces == ["lo"], "Mooncake listens on every interface. Run ci/mooncake."


@pytest.fixture
def connect():
    opened = []

    def connect(**extra):
        opened.append(open_connector(ConnectorConfig(name=NAME, extra=extra)))
        return opened[-1]

    yield connect
    for connector in opened:
        connector.close()


def mebibyte(value):
    return Tensors(sample=0, tensors={"x": torch.full((MIB // 4,), float(value))})


def value_of(chunk):
    (value,) = chunk.tensors["x"].unique().tolist()
    return value


def carried():
    return psutil.net_io_counters().bytes_recv


def listening():
    return [port for port in psutil.Process().net_connections() if port.status == "LISTEN"]


def through_mooncake(deploy_file, first, second, **extra):
    second = {**second, "input_connectors": {"from_stage_0": "far"}}
    connectors = {"far": {"name": NAME, "extra": extra}}
    return deploy_file(first, second, connectors=connectors, max_queued_chunks=2)


def test_tensors_cross_two_workers_over_tcp_in_a_pool_that_is_reused(deploy_file):
    stages = {"kind": "tensors", **WORKER}, {"kind": "double", **WORKER}
    extra = {"host": "127.0.0.1", "protocol": "tcp", "memory_pool_size": 4 * MIB}
    with Omni(deploy=through_mooncake(deploy_file, *stages, **extra)) as omni:
        assert len({os.getpid(), *(replicas(omni, stage)[0]["pid"] for stage in (0, 1))}) == 3
        stream = omni.stream("x", repeat=1000)
        next(stream)
        stream.close()
        before, chunks = carried(), omni.generate("x", repeat=64)[0].tensors
        assert carried() - before > 64 * MIB / 4
    assert len(chunks) == 64
    for number, chunk in enumerate(chunks):
        assert torch.equal(chunk.tensors["large"], torch.full((256, 512), 2.0 * number).bfloat16())
        assert chunk.tensors["small"] == 2 * number


def test_each_kind_of_chunk_arrives_and_its_ticket_is_small(connect):
    sender, reader = connect(), connect()

    def cross(chunk):
        ticket = pickle.dumps(sender.put(chunk))
        assert len(ticket) < 2000
        return reader.get(pickle.loads(ticket))

    tensors = {
        "odd": torch.randint(255, (70_001,), dtype=torch.uint8),
        "after it": torch.randn(300, 200, dtype=torch.float64).T,
        "empty": torch.empty(0, 3),
    }
    waveform = np.random.default_rng(0).random((2, 30_000), np.float32)
    frames = [Image.effect_noise((300, 300), 50).convert(mode) for mode in ("RGB", "P")]
    sent = [
        Tensors(sample=0, tensors=tensors),
        Audio(sample=0, waveform=waveform, sample_rate=8000),
        Video(sample=1, frames=frames, fps=8),
        Text(sample=2, text="small"),
    ]
    got = list(map(cross, sent))  # Each must outlast the later ones, which reuse its slot.
    torch.testing.assert_close(got[0].tensors, tensors, rtol=0, atol=0)
    assert np.array_equal(got[1].waveform, waveform)
    assert got[2:] == sent[2:]


def test_a_full_pool_holds_senders_back_until_chunks_are_read(connect, monkeypatch):
    monkeypatch.setattr(SlotPool, "unread_seconds", 60)  # Only a receipt makes room in time.
    sender, reader = connect(memory_pool_size="2MiB"), connect(memory_pool_size="2MiB")
    first, second = sender.put(mebibyte(1)), sender.put(mebibyte(2))
    with ThreadPoolExecutor(6) as threads:
        third = threads.submit(sender.put, mebibyte(3))
        with pytest.raises(TimeoutError):
            third.result(0.2)
        assert value_of(reader.get(second)) == 2
        assert value_of(reader.get(third.result())) == 3
        crossed = threads.map(lambda i: value_of(reader.get(sender.put(mebibyte(i)))), range(60))
        assert list(crossed) == list(range(60))
    assert value_of(reader.get(first)) == 1


def test_chunks_that_nobody_reads_give_way_oldest_first(connect, monkeypatch):
    monkeypatch.setattr(SlotPool, "unread_seconds", 0)
    sender, reader = connect(memory_pool_size="3MiB"), connect()
    tickets = [sender.put(mebibyte(number)) for number in range(50)]
    assert len({offer.address for _, offer in tickets}) == 3
    with pytest.raises(OmniError, match=r"overwritten before it was read.*`memory_pool_size`"):
        reader.get(tickets[-4])
    assert [value_of(reader.get(ticket)) for ticket in tickets[-3:]] == [47, 48, 49]


def test_a_chunk_larger_than_the_pool_is_refused(connect):
    with pytest.raises(OmniError, match="Raise `memory_pool_size`"):
        connect(memory_pool_size=MIB // 2).put(mebibyte(0))


def test_closing_frees_the_memory_and_the_ports_and_wakes_a_sender(connect):
    eventually(lambda: not listening())
    sender = connect(memory_pool_size="128MiB")
    for number in range(128):
        sender.put(mebibyte(number))
    full = psutil.Process().memory_info().rss
    assert listening()
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(sender.put, mebibyte(0))
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        sender.close()
        assert "has been closed" in str(waiting.exception())
    del waiting
    gc.collect()
    assert not listening()
    assert full - psutil.Process().memory_info().rss > 120 * MIB
    with pytest.raises(OmniError, match="has been closed"):
        sender.put(mebibyte(0))


def test_a_frozen_or_dead_sender_is_an_error_and_the_reader_goes_on(connect, monkeypatch):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "5")  # The least that Mooncake allows.
    reader, other = connect(memory_pool_size=MIB), connect()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-Pc", SENDER], **pipes) as sender:
        try:
            tickets = pickle.load(sender.stdout)
            assert value_of(reader.get(tickets[1])) == 1
            for harm, ticket in ((signal.SIGSTOP, tickets[2]), (signal.SIGKILL, tickets[3])):
                sender.send_signal(harm)
                os.waitid(os.P_PID, sender.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                with pytest.raises(OmniError, match=r"could not read a chunk from 127\.0\.0\.1:"):
                    reader.get(ticket)
        finally:
            sender.kill()
    assert value_of(reader.get(other.put(mebibyte(7)))) == 7


def test_the_keys_of_other_engines_files_are_honoured(connect):
    extra = {"host": "auto", "role": "auto", "sender_host": "auto", "device_name": ""}
    extra |= {"memory_pool_size": 2**32, "memory_pool_device": "cpu", "codec_chunk_frames": 25}
    for host in ("auto", "127.0.0.2"):
        connector = connect(**extra | {"host": host})
        ticket = connector.put(mebibyte(5))
        assert ticket[1].sender.partition(":")[0] == host.replace("auto", "127.0.0.1")
        assert value_of(connector.get(ticket)) == 5


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"zmq_port": 50051}, "no use for `zmq_port: 50051`.*Remove it"),
        ({"role": "sender"}, "no use for `role: sender`"),
        ({"memory_pool_device": "cuda"}, "no `memory_pool_device: cuda`. Use `cpu`"),
        ({"memory_pool_sise": 1}, "memory_pool_sise.*memory_pool_size"),
        ({"memory_pool_size": -1}, "`memory_pool_size` must be a size"),
        ({"protocol": "udp"}, "`protocol`.*udp"),
        ({"protocol": "rdma", "device_name": "absent_0"}, "no RDMA device named absent_0"),
        ({"protocol": "tcp", "device_name": "absent_0"}, "`device_name` chooses RDMA devices"),
        ({"host": 7}, "`host`.*must be text"),
        ({"host": "192.0.2.1"}, "`host: 192.0.2.1` is no address of this machine"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(connect, extra, message):
    with pytest.raises(InputError, match=message):
        connect(**extra)


def test_a_missing_wheel_fails_only_its_own_use(deploy_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(OmniError, match=r"Install `omni-core\[mooncake\]`"):
        Omni(deploy=through_mooncake(deploy_file, {}, {}))
    with Omni(deploy=deploy_file({}, {}, connectors={"unused": {"name": NAME}})) as omni:
        assert say(omni, "still here") == ["still", "here"]
