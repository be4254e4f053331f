"""Puts a server with light stages under load, and checks every answer."""

import json
import os
import random
import signal
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any

import psutil

from omni_core.bench.http_client import (
    PATIENCE_SECONDS,
    ServerProcess,
    chat_body,
    chat_pieces,
    http_request,
)
from omni_core.bench.light_stages import Echo, Pack, Unpack, deploy_file
from omni_core.bench.suite import Result
from omni_core.bench.worker import Worker
from omni_core.mesh.shared_memory import REST_SECONDS
from omni_core.plugin import OmniError

FAULTS = ("wrong", "hung", "cut off")
"""The outcomes that fail the benchmark."""
_WORDS = 8
_MAX_QUEUED = 32  # Fewer than the crowd, so that a backlog gets 429s.
_SOAK_CLIENTS = 16
_PROBE_SECONDS = 0.01


def outcome(address: str, number: int, leaves: bool = False) -> str:
    """Sends one numbered request, and returns a word or a status code for how it ended.

    A client that leaves does so after the first word.
    """
    expected = "".join(f"{number}.{word} " for word in range(_WORDS))
    received = ""
    try:
        with http_request(address, "/v1/chat/completions", chat_body(expected)) as response:
            if response.status != 200:
                return str(response.status) if "error" in json.load(response) else "wrong"
            for piece in chat_pieces(response):
                received += piece
                if not expected.startswith(received):
                    return "wrong"
                if leaves:
                    return "dropped"
    except TimeoutError:
        return "hung"
    except OSError:
        return "cut off"
    except OmniError:
        return "error event"
    return "answered" if received == expected else "wrong"


class _Crowd:
    def __init__(self, address: str, clients: int, rounds: int) -> None:
        self._address = address
        self._clients = clients
        self._rounds = rounds

    def run(self) -> Counter[str]:
        """Sends each round's requests at the same moment, and counts their outcomes."""
        together = Barrier(self._clients)

        def client(number: int) -> str:
            together.wait()
            return outcome(self._address, number)

        with ThreadPoolExecutor(self._clients) as threads:
            return Counter(threads.map(client, range(self._clients * self._rounds)))


def crowd(folder: Path, platform: str, clients: int, rounds: int) -> Result:
    """Returns the outcomes of many simultaneous requests, and the latency of /health meanwhile.

    The clients have a process of their own, so that their threads do not delay the probe.
    """
    arguments = "--deploy", deploy_file(folder, Echo), "--max-queued-requests", _MAX_QUEUED
    with (
        closing(ServerProcess(folder, *arguments, "--platform", platform)) as server,
        closing(Worker(_Crowd(server.address, clients, rounds))) as worker,
        ThreadPoolExecutor(1) as thread,
    ):
        running = thread.submit(worker.ask, "run")
        times = []
        while not running.done():
            started = time.perf_counter()
            status = _health(server)["status"]
            times.append(time.perf_counter() - started if status == "ok" else float("inf"))
            time.sleep(_PROBE_SECONDS)
    health = {"probes": len(times), "median_s": statistics.median(times), "worst_s": max(times)}
    return {"outcomes": dict(running.result()), "health": health}


def soak(folder: Path, platform: str, requests: int, kill_every: int) -> Result:
    """Returns the outcomes of a long run with faults, and the resources held before and after.

    The server has two worker processes, with tensors between them. They are killed in turn.
    """
    file = deploy_file(folder, Pack, Unpack, distributed_executor_backend="mp")
    leavers = set(random.Random(0).sample(range(requests), requests // 10))
    with (
        closing(ServerProcess(folder, "--deploy", file, "--platform", platform)) as server,
        ThreadPoolExecutor(_SOAK_CLIENTS) as threads,
    ):
        killed: list[int] = []

        def client(number: int) -> str:
            if number % kill_every == kill_every // 2:
                killed.append(_ready_workers(server)[len(killed) % 2])
                os.kill(killed[-1], signal.SIGKILL)
            return outcome(server.address, number, number in leavers)

        list(threads.map(partial(outcome, server.address), range(kill_every)))  # A warm-up.
        before = _resources(server)
        outcomes = Counter(threads.map(client, range(requests)))
        after = _resources(server)
        restarts = sum(stage["replicas"][0]["restarts"] for stage in _health(server)["stages"])
    return {"outcomes": dict(outcomes), "restarts": restarts, "before": before, "after": after}


def _health(server: ServerProcess) -> Any:
    with http_request(server.address, "/health") as response:
        return json.load(response)


def _ready_workers(server: ServerProcess, idle: bool = False) -> list[int]:
    """Waits until every stage is healthy, and idle if asked. Returns their workers' process ids."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        stages = _health(server)["stages"]
        is_busy = any(stage["requests"] for stage in stages)
        if all(stage["healthy"] for stage in stages) and not (idle and is_busy):
            return [stage["replicas"][0]["pid"] for stage in stages]
        time.sleep(0.05)
    raise OmniError(f"The server's stages did not come to rest: {stages}")


def _resources(server: ServerProcess) -> dict[str, int]:
    """Returns what the server and its workers hold, once they are idle."""
    _ready_workers(server, idle=True)
    time.sleep(REST_SECONDS + 1)
    server_process = psutil.Process(server.process.pid)
    processes = [server_process, *server_process.children(recursive=True)]
    files = 0
    shared_sizes = {}  # By inode, since several processes may hold one segment open.
    for process in processes:
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            if "memfd:" in str(descriptor.readlink()):
                status = descriptor.stat()
                shared_sizes[status.st_ino] = status.st_size
            else:
                files += 1
    return {
        "processes": len(processes),
        "threads": sum(process.num_threads() for process in processes),
        "files": files,
        "shared_memory_bytes": sum(shared_sizes.values()),
        "memory_bytes": sum(process.memory_info().rss for process in processes),
    }
