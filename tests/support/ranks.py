"""Real gloo ranks that stay up, so that many tests pay once for their imports."""

import importlib
import multiprocessing.connection
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch

from omni_core.config.parallel import Parallel, RankAssignment
from omni_core.mesh.world import form_groups, join


class World:
    def __init__(self, size, folder):
        self.size, self._folder, self._lives, self._ranks = size, folder, 0, []

    def run(self, function, *arguments, **degrees):
        """Each rank's `function(ranks, *arguments)`. It must be at the top of a test file."""
        if not self._ranks:
            self._start()
        name = function.__module__, function.__name__
        for _, end in self._ranks:
            end.send((*name, arguments, Parallel(**degrees)))
        results, waiting = {}, [end for _, end in self._ranks]
        while waiting:
            ready = multiprocessing.connection.wait(waiting, 300)
            for end in ready or [None]:
                failure, results[end] = end.recv() if end else ("The ranks hang.", None)
                if failure:
                    self.close()
                    pytest.fail(failure, pytrace=False)
                waiting.remove(end)
        return [results[end] for _, end in self._ranks]

    def close(self):
        while self._ranks:
            process, end = self._ranks.pop()
            process.kill()
            process.wait()
            end.close()

    def _start(self):
        self._lives += 1
        root = str(Path(__file__).parents[2])  # pytest names a test module from there.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([*filter(None, sys.path), root])}
        for rank in range(self.size):
            near, far = multiprocessing.Pipe()
            with far:
                source = f"from support.ranks import serve; serve({far.fileno()})"
                command = [sys.executable, "-P", "-c", source]
                process = subprocess.Popen(command, env=environment, pass_fds=[far.fileno()])
            seat = RankAssignment(rank=rank, rendezvous=f"file://{self._folder}/{self._lives}")
            near.send((self.size, seat, bytes(multiprocessing.current_process().authkey)))
            self._ranks.append((process, near))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    yield (world := World(2, tmp_path_factory.mktemp("ranks")))
    world.close()


def serve(descriptor):
    end = multiprocessing.connection.Connection(descriptor)
    # With the same key on both sides, tensors can cross in shared memory.
    size, seat, multiprocessing.current_process().authkey = end.recv()
    torch.set_num_threads(1)
    join(Parallel(vae=size), seat, "gloo")
    while True:
        module, name, arguments, parallel = end.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            with torch.no_grad():
                end.send((None, function(form_groups(parallel, "gloo"), *arguments)))
        except BaseException:
            end.send((f"On rank {seat.rank}:\n{traceback.format_exc()}", None))
