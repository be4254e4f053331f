"""Hosts one replica in a worker process, and answers its parent's calls.

The main thread reads the control channel, and each call is answered by a thread of its own.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

from omni_core.api import Chunk, Cores, InputError, OmniError
from omni_core.api.cores import release_thread_pool
from omni_core.config import private_log
from omni_core.mesh.channel import Channel, ClosedError
from omni_core.mesh.outcomes import OutOfStepError
from omni_core.mesh.shared_memory import SharedMemory
from omni_core.plugin.errors import ContextLengthError, summarize
from omni_core.runtime import threads
from omni_core.runtime.executors.base import (
    CancelledError,
    ReplicaLostError,
    StageError,
)
from omni_core.runtime.executors.credit import RunCredit
from omni_core.runtime.executors.local import LocalExecutor
from omni_core.runtime.executors.messages import (
    END_OF_UPSTREAM,
    UPSTREAM_FAILED,
    CheckCall,
    Credits,
    NewCall,
    ReportCall,
    RunCall,
    SleepCall,
    StopRun,
    WakeCall,
)
from omni_core.runtime.executors.outbox import Outbox, WorkerEmitter

_HEARTBEAT_SECONDS = 0.25


def serve(control_descriptor: int) -> NoReturn:
    """Loads the replica, answers calls until the parent hangs up, and ends the process."""
    memory = SharedMemory()
    control = Channel.inherit(control_descriptor, memory)
    status = 0
    try:
        setup = control.receive()
        executor = LocalExecutor(setup, Cores())
        try:
            _start(executor, control, memory)
            _Calls(executor, control, setup.config.supervision.max_queued_chunks).serve()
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


def _start(executor: LocalExecutor, control: Channel, memory: SharedMemory) -> None:
    info = executor.start()
    private_log.start_if_requested()
    control.send(info)
    release_thread_pool()
    heartbeats = partial(_send_heartbeats, control, executor, memory)
    threading.Thread(target=heartbeats, name="omni-heartbeat", daemon=True).start()


class _Calls:
    """Acts on the parent's messages: starts each call on a thread, and gives credit or stops it."""

    def __init__(self, executor: LocalExecutor, control: Channel, window: int) -> None:
        self._executor = executor
        self._control = control
        self._window = window
        self._outbox = Outbox(control)
        self._credits: dict[int, RunCredit] = {}
        """By run number. A message may still come for a run that has ended."""

    def serve(self) -> NoReturn:
        try:
            while True:
                self._act_on(self._control.receive())
        finally:
            for credit in self._credits.copy().values():  # The stage cannot close while they wait.
                credit.stop()

    def _act_on(self, message: NewCall | Credits | StopRun) -> None:
        match message:
            case NewCall(None):
                threads.run_soon(partial(_answer, self._control.accept(), self._executor))
            case NewCall(int(number)):
                channel = self._control.accept()
                emit = WorkerEmitter(number, channel, self._outbox, self._window)
                self._credits[number] = emit.credit
                self._executor.model_threads.run_soon(partial(self._run, number, channel, emit))
            case Credits(passed_on):
                for number, count in passed_on.items():
                    if credit := self._credits.get(number):
                        credit.note_passed_on(count)
            case StopRun(number):
                if credit := self._credits.get(number):
                    credit.stop()

    def _run(self, number: int, channel: Channel, emit: WorkerEmitter) -> None:
        with suppress(ClosedError), channel, ExitStack() as cleanup:
            cleanup.callback(self._credits.pop, number)
            reply: object = None
            try:
                call: RunCall = channel.receive()
                upstream = None
                if call.has_upstream:
                    upstream = _read_upstream(cleanup.enter_context(channel.accept()))
                self._executor.run_on_this_thread(call.task, upstream, emit)
            except BaseException as error:
                reply = portable(error)
            threads.offer_this_thread()
            emit.end(reply)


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
    with suppress(ClosedError), channel:
        reply: object = None
        try:
            match channel.receive():
                case CheckCall(request):
                    executor.check(request)
                case ReportCall():
                    reply = executor.kernel_reports()
                case SleepCall():
                    reply = executor.sleep()
                case WakeCall():
                    executor.wake()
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
