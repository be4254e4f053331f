"""The lasting threads that requests run on."""

import asyncio
import contextvars
import threading
import weakref

import psutil
import pytest
import torch

from omni_core import AsyncOmni
from omni_core.runtime import threads
from support import python
from support.runtime import WORKER, eventually, on_both, say


@pytest.fixture(autouse=True)
def no_idle_threads(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 600)  # However slow this machine is.
    threads.retire_threads()
    yield
    threads.retire_threads()


@pytest.fixture
def started(monkeypatch):
    """The names of the threads that this process starts."""
    names, start = [], threading.Thread.start

    def record(thread):
        names.append(thread.name)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", record)
    return names


def test_sequential_requests_start_no_thread_after_the_first(start, started):
    omni = start({}, {}, {})
    say(omni, "x y")
    assert started.count("omni-request") == started.count("omni-model") == 3, "one for each stage"
    started.clear()
    for _ in range(200):
        assert say(omni, "x y") == ["x", "y"]
    assert started == []


@on_both
def test_workers_and_their_feeders_keep_their_threads_too(start, started):
    omni = start({}, WORKER)
    served_on = set(say(omni, "1:thread"))
    started.clear()
    for _ in range(30):
        served_on.update(say(omni, "1:thread"))
    # How many of the first request's threads ran at once depends on timing, but has a bound.
    assert len(started) <= 1
    assert len(served_on) == 1


@pytest.mark.parametrize("place", [{}, WORKER], ids=["in the process", "in a worker"])
def test_a_model_keeps_its_thread_through_pauses_and_other_work(start, place):
    """cuDNN builds its plans again for each thread that runs the model, and never frees them."""
    omni = start({}, place, {})
    say(omni, "0:idle=0.001 1:idle=0.001")  # Any other thread now ends as soon as it is idle.
    threads.retire_threads()
    served_on = set()
    for _ in range(5):
        eventually(lambda: all(thread.name != "omni-request" for thread in threading.enumerate()))
        for result in omni.generate(["0:thread 1:thread 2:thread"] * 3):
            served_on.add(tuple(result.text.split()))
    (one_for_each_stage,) = served_on
    assert len(set(one_for_each_stage)) == 3
    omni.close()
    eventually(lambda: not set(map(int, one_for_each_stage)) & native_threads())


def test_work_never_waits_for_a_busy_or_hung_thread():
    released, barrier = threading.Event(), threading.Barrier(40)
    hung = threads.submit(released.wait)
    futures = [threads.submit(lambda: barrier.wait(120)) for _ in range(40)]
    assert sorted(future.result() for future in futures) == list(range(40))
    assert not hung.done()
    released.set()


def test_threads_end_when_they_stay_idle(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.001)
    for number in range(300):  # Some work arrives just as the time runs out.
        threading.Event().wait(0.001)
        assert threads.submit(lambda number=number: number).result(120) == number
    thread = threads.submit(threading.current_thread).result()
    eventually(lambda: not thread.is_alive())


def test_retiring_ends_an_idle_thread_at_once_and_a_busy_one_when_it_finishes():
    released = threading.Event()
    busy = threads.submit(lambda: released.wait() and threading.current_thread())
    idle = threads.submit(threading.current_thread).result()
    threads.retire_threads()
    eventually(lambda: not idle.is_alive())
    released.set()
    eventually(lambda: not busy.result().is_alive())


def test_an_idle_thread_keeps_nothing_of_its_last_work():
    variable, tensor = contextvars.ContextVar("left behind"), torch.zeros(1)
    reference = weakref.ref(tensor)
    threads.submit(lambda tensor=tensor: variable.set(tensor)).result()
    del tensor
    eventually(lambda: reference() is None)
    assert threads.submit(lambda: variable.get(None)).result() is None


def native_threads():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.fixture
def start_openmp_workers():
    """Gives a function that computes on the calling thread, and returns its new workers' ids."""

    def compute():
        before = native_threads()
        torch.set_num_threads(3)
        torch.ones(2**22).sum()
        assert native_threads() - before
        return native_threads() - before

    earlier = torch.get_num_threads()
    torch.set_num_threads(3)  # This starts torch's own pool, which is not OpenMP's.
    yield compute
    torch.set_num_threads(earlier)


def test_an_idle_thread_has_no_openmp_workers(start_openmp_workers):
    workers = threads.submit(start_openmp_workers).result()
    eventually(lambda: not workers & native_threads())


def test_an_async_request_ends_the_openmp_workers_of_its_caller(deploy_file, start_openmp_workers):
    async def main():
        async with AsyncOmni(deploy=deploy_file({})) as omni:
            workers = start_openmp_workers()
            await omni.generate("x")
            eventually(lambda: not workers & native_threads())

    threads.submit(lambda: asyncio.run(main())).result()  # On a thread with no workers yet.


def test_loading_ends_the_openmp_workers_of_its_thread(start, start_openmp_workers):
    def load():
        workers = start_openmp_workers()
        start({})
        eventually(lambda: not workers & native_threads())

    threads.submit(load).result()  # On a thread with no workers yet.


def test_an_error_that_escapes_is_reported_and_the_thread_goes_on(monkeypatch):
    reported = []
    monkeypatch.setattr(threading, "excepthook", reported.append)
    threads.run_soon(lambda: 1 / 0)
    assert eventually(lambda: reported)[0].exc_type is ZeroDivisionError
    eventually(lambda: threads.submit(threading.current_thread).result() is reported[0].thread)


def test_a_fork_gets_threads_of_its_own_and_a_hung_thread_does_not_delay_the_exit():
    source = """
import os, threading
from omni_core.runtime import threads
threads.run_soon(threading.Event().wait)
threads.submit(int).result()
if not os.fork():
    print(threads.submit(os.getppid).result(60) == os.getppid(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(source) == "True\n"
