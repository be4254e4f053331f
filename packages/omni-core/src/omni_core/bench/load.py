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

from omni_core.bench.http_client import PATIENCE_SECONDS, Server, ask, chat_body, chat_pieces
from omni_core.bench.light_stages import Echo, Pack, Unpack, deploy_file
from omni_core.bench.worker import Worker
from omni_core.mesh.shared_memory import REST_SECONDS
from omni_core.plugin import OmniError

FAULTS = ("wrong", "hung", "cut off")
_WORDS = 8
_QUEUE = 32  # Fewer than the crowd, so that a backlog gets 429s.
_SOAK_CLIENTS = 16


def outcome(address: str, number: int, leaves: bool = False) -> str:
    """A client that leaves does so after the first word."""
    expected, found = "".join(f"{number}.{word} " for word in range(_WORDS)), ""
    try:
        with ask(address, "/v1/chat/completions", chat_body(expected)) as response:
            if response.status != 200:
                return str(response.status) if "error" in json.load(response) else "wrong"
            for piece in chat_pieces(response):
                if not expected.startswith(found := found + piece):
                    return "wrong"
                if leaves:
                    return "dropped"
    except TimeoutError:
        return "hung"
    except OSError:
        return "cut off"
    except OmniError:
        return "error event"
    return "answered" if found == expected else "wrong"


class _Crowd:
    def __init__(self, address: str, clients: int, rounds: int) -> None:
        self._address, self._clients, self._rounds = address, clients, rounds

    def run(self) -> Counter[str]:
        together = Barrier(self._clients)

        def client(number: int) -> str:
            together.wait()
            return outcome(self._address, number)

        with ThreadPoolExecutor(self._clients) as threads:
            return Counter(threads.map(client, range(self._clients * self._rounds)))


def crowd(folder: Path, platform: str, clients: int, rounds: int) -> dict[str, Any]:
    """The clients have a process of their own, so that their threads do not delay the probe."""
    arguments = "--deploy", deploy_file(folder, Echo), "--max-queued-requests", _QUEUE
    with (
        closing(Server(folder, *arguments, "--platform", platform)) as server,
        closing(Worker(_Crowd(server.address, clients, rounds))) as worker,
        ThreadPoolExecutor(1) as thread,
    ):
        running, times = thread.submit(worker.ask, "run"), []
        while not running.done():
            started = time.perf_counter()
            status = _health(server)["status"]
            times.append(time.perf_counter() - started if status == "ok" else float("inf"))
            time.sleep(0.01)
    health = {"probes": len(times), "median_s": statistics.median(times), "worst_s": max(times)}
    return {"outcomes": dict(running.result()), "health": health}


def soak(folder: Path, platform: str, requests: int, kill_every: int) -> dict[str, Any]:
    """Two worker processes, with tensors between them. They are killed in turn."""
    file = deploy_file(folder, Pack, Unpack, distributed_executor_backend="mp")
    leavers = set(random.Random(0).sample(range(requests), requests // 10))
    with (
        closing(Server(folder, "--deploy", file, "--platform", platform)) as server,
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
        restarts = sum(own["replicas"][0]["restarts"] for own in _health(server)["stages"])
    return {"outcomes": dict(outcomes), "restarts": restarts, "before": before, "after": after}


def _health(server: Server) -> Any:
    with ask(server.address, "/health") as response:
        return json.load(response)


def _ready_workers(server: Server, idle: bool = False) -> list[int]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        stages = _health(server)["stages"]
        if all(own["healthy"] and not (idle and own["requests"]) for own in stages):
            return [own["replicas"][0]["pid"] for own in stages]
        time.sleep(0.05)
    raise OmniError(f"The server's stages did not come to rest: {stages}")


def _resources(server: Server) -> dict[str, int]:
    """Of the server and its workers, once they are idle."""
    _ready_workers(server, idle=True)
    time.sleep(REST_SECONDS + 1)
    family = [own := psutil.Process(server.process.pid), *own.children(recursive=True)]
    files = [path for one in family for path in Path(f"/proc/{one.pid}/fd").iterdir()]
    shared = [path for path in files if "memfd:" in str(path.readlink())]
    return {
        "processes": len(family),
        "threads": sum(one.num_threads() for one in family),
        "files": len(files) - len(shared),
        "shared_memory_bytes": sum({p.stat().st_ino: p.stat().st_size for p in shared}.values()),
        "memory_bytes": sum(one.memory_info().rss for one in family),
    }
