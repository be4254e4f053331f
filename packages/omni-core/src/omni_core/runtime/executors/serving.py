"""Hosts one replica in a worker process, and answers its parent's calls.

The control channel carries the setup and then the heartbeats. Each call has a channel of its own,
on which it is answered by a thread of its own.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, NoReturn

from omni_core.api import Chunk, Cores, InputError, OmniError, Request
from omni_core.api.cores import release_thread_pool
from omni_core.config import private_log
from omni_core.mesh.channel import Channel, ClosedError
from omni_core.mesh.outcomes import OutOfStepError
from omni_core.mesh.shared_memory import SharedMemory
from omni_core.plugin.errors import ContextLengthError, summarize
from omni_core.runtime import threads
from omni_core.runtime.executors.base import (
    CancelledError,
    ExecutorTask,
    ReplicaLostError,
    StageError,
)
from omni_core.runtime.executors.local import LocalExecutor

_HEARTBEAT_SECONDS = 0.25

END_OF_UPSTREAM = None
UPSTREAM_FAILED = False


class CheckCall(NamedTuple):
    """A CheckCall asks the worker to check a request. It answers None, or an error."""

    request: Request


class RunCall(NamedTuple):
    """A RunCall asks the worker to serve a request. It sends chunks, and then None or an error.

    The parent answers each chunk with whether to go on. If there is an upstream, the parent opens a
    second channel, on which the worker asks for each chunk. The answer is that chunk, or
    `END_OF_UPSTREAM`, or `UPSTREAM_FAILED`.
    """

    task: ExecutorTask
    has_upstream: bool


class ReportCall(NamedTuple):
    """A ReportCall asks the worker for its kernel reports."""


def serve(control_descriptor: int) -> NoReturn:
    """Loads the replica, answers calls until the parent hangs up, and ends the process."""
    memory = SharedMemory()
    control = Channel.inherit(control_descriptor, memory)
    status = 0
    try:
        executor = LocalExecutor(control.receive(), Cores())
        try:
            _host(executor, control, memory)
        except ClosedError:
            executor.close()
    except BaseException as error:
        status = 1
        with suppress(ClosedError):
            control.send(portable(error))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Whatever its threads are doing.


def portable(error: BaseException) -> OmniError:
    """Returns a copy of an error for another process, where its own class may not exist.

    The copy's class still says whether the request or the stage is at fault.
    """
    copy: OmniError
    if isinstance(error, OutOfStepError):
        copy = ReplicaLostError(str(error))
    else:
        known = (ContextLengthError, InputError, StageError, OmniError)
        error_class = next((cls for cls in known if isinstance(error, cls)), StageError)
        copy = error_class(summarize(error))
    private_log.carry_description(error, copy)
    if isinstance(copy, StageError):
        copy.add_note("In its worker:\n" + "".join(traceback.format_exception(error)))
    return copy


def _host(executor: LocalExecutor, control: Channel, memory: SharedMemory) -> NoReturn:
    info = executor.start()
    private_log.start_if_requested()
    control.send(info)
    release_thread_pool()
    heartbeats = partial(_send_heartbeats, control, executor, memory)
    threading.Thread(target=heartbeats, name="omni-heartbeat", daemon=True).start()
    while True:
        threads.run_soon(partial(_answer, control.accept(), executor))


def _send_heartbeats(control: Channel, executor: LocalExecutor, memory: SharedMemory) -> None:
    with suppress(ClosedError):
        try:
            while True:
                control.send(executor.heartbeat())
                memory.release_if_idle()
                time.sleep(_HEARTBEAT_SECONDS)
        except StageError as error:
            control.send(error)


def _answer(channel: Channel, executor: LocalExecutor) -> None:
    emit_lock = threading.Lock()

    def emit(chunk: Chunk) -> None:
        with emit_lock:  # Waiting for each answer is the back-pressure.
            channel.send(chunk)
            if not channel.receive():
                raise CancelledError

    with suppress(ClosedError), channel, ExitStack() as cleanup:
        reply: object = None
        try:
            match channel.receive():
                case CheckCall(request):
                    executor.check(request)
                case RunCall(task, has_upstream=True):
                    feed = cleanup.enter_context(channel.accept())
                    executor.run(task, _read_upstream(feed), emit)
                case RunCall(task):
                    executor.run(task, None, emit)
                case ReportCall():
                    reply = executor.kernel_reports()
        except BaseException as error:
            reply = portable(error)
        threads.offer_this_thread()
        channel.send(reply)


def _read_upstream(feed: Channel) -> Iterator[Chunk]:
    while True:
        feed.send(None)  # Asking for each chunk tells the parent that the stage waits for it.
        chunk = feed.receive()
        if chunk is END_OF_UPSTREAM:
            return
        if chunk is UPSTREAM_FAILED:
            raise CancelledError
        yield chunk
