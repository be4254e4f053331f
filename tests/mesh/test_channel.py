"""The channel between a process and its child, with both ends in this process."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from omni_core.mesh.channel import Channel, ClosedError
from omni_core.mesh.shared_memory import SharedMemory


@pytest.fixture(params=["shared memory", "frames alone"])
def ends(request):
    is_shared = request.param == "shared memory"
    memories = [SharedMemory() if is_shared else None for _ in range(2)]
    near, far_socket = Channel.pair(memories[0])
    with near, Channel.inherit(far_socket.detach(), memories[1]) as far:
        yield near, far
    for memory in filter(None, memories):
        memory.clear()


def test_large_and_small_messages_from_many_threads_arrive_whole(ends):
    near, far = ends
    sizes = [0, 1, 2**18] * 10
    with ThreadPoolExecutor(4) as senders:
        for number, size in enumerate(sizes):
            tensor = torch.full((size,), number, dtype=torch.bfloat16)
            senders.submit(near.send, (number, tensor, np.full(size, number)))
        messages = [far.receive() for _ in sizes]
    assert sorted(number for number, _, _ in messages) == list(range(len(sizes)))
    for number, tensor, array in messages:
        assert tensor.tolist() == array.tolist() == [number] * sizes[number]


def test_a_channel_opens_others_between_its_messages_and_leaks_no_descriptor(ends):
    near, far = ends
    descriptors = psutil.Process().num_fds()
    near.send("before")
    with near.open() as second:
        near.send("after")
        assert far.receive() == "before"
        with far.accept() as accepted:
            assert not accepted.poll(0)
            second.send("on the second")
            assert accepted.poll(60)
            assert (accepted.receive(), far.receive()) == ("on the second", "after")
    assert psutil.Process().num_fds() == descriptors


def test_closing_wakes_the_readers_at_both_ends(ends):
    near, far = ends
    with ThreadPoolExecutor(2) as readers:
        reads = [readers.submit(near.receive), readers.submit(far.accept)]
        near.close()
        assert [type(read.exception(60)) for read in reads] == [ClosedError] * 2
    for end in ends:
        with pytest.raises(ClosedError):
            end.send("too late")


def test_a_fork_can_drop_its_copy_without_ending_the_stream(ends):
    near, far = ends
    if not (child := os.fork()):
        far.close_in_fork()
        os._exit(0)
    os.waitpid(child, 0)
    near.send("still open")
    assert far.receive() == "still open"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_channel_holds_one_descriptor_and_closes_it_once(is_closed, monkeypatch):
    """Every open request has a channel or two, and a process may be limited to 1024 descriptors."""
    gc.collect()  # Earlier tests' garbage may hold descriptors too.
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", errors.append)
    descriptors = psutil.Process().num_fds()
    channel, far = Channel.pair()
    far.close()
    assert psutil.Process().num_fds() == descriptors + 1
    if is_closed:
        channel.close()
        channel.close()
    del channel
    assert psutil.Process().num_fds() == descriptors
    assert errors == []
