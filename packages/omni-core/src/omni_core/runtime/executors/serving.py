"""What a worker process does: hosts one replica, and answers each call on a thread."""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NoReturn

from omni_core.api import Chunk, Cores, InputError, OmniError, Request
from omni_core.api.cores import release_thread_pool
from omni_core.config import private_log
from omni_core.plugin.errors import ContextLengthError, summarize
from omni_core.runtime.connectors.shared_memory import SharedMemory
from omni_core.runtime.executors.base import CancelledError, StageError
from omni_core.runtime.executors.channel import Channel, ClosedError
from omni_core.runtime.executors.local import LocalExecutor

_BEAT_SECONDS = 0.25


def serve(descriptor: int) -> NoReturn:
    memory = SharedMemory()
    control, status = Channel(socket.socket(fileno=descriptor), memory), 0
    try:
        config, readers, platform, expected = control.receive()
        executor = LocalExecutor(config, readers, platform, Cores(), expected)
        try:
            about = executor.start()
            private_log.start_if_requested()
            control.send(about)
            release_thread_pool()
            threading.Thread(target=_beat, args=(control, executor, memory), daemon=True).start()
            while True:
                threading.Thread(target=_answer, args=(control.accept(), executor)).start()
        except ClosedError:
            executor.close()
    except BaseException as error:
        status = 1
        with suppress(ClosedError):
            control.send(portable(error))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Whatever its threads are doing.


def _beat(control: Channel, executor: LocalExecutor, memory: SharedMemory) -> None:
    with suppress(ClosedError):
        try:
            while True:
                control.send(executor.pulse())
                memory.rest()
                time.sleep(_BEAT_SECONDS)
        except StageError as error:
            control.send(error)


def _answer(call: Channel, executor: LocalExecutor) -> None:
    asking = threading.Lock()

    def emit(chunk: Chunk) -> None:
        with asking:  # Waiting for each answer is the back-pressure.
            call.send(chunk)
            if not call.receive():
                raise CancelledError

    with suppress(ClosedError), call, ExitStack() as stack:
        try:
            if isinstance(work := call.receive(), Request):
                executor.check(work)
            else:
                task, is_fed = work
                upstream = _fed(stack.enter_context(call.accept())) if is_fed else None
                executor.run(task, upstream, emit)
        except BaseException as error:
            call.send(portable(error))
        else:
            call.send(None)


def _fed(feed: Channel) -> Iterator[Chunk]:
    while True:
        feed.send(None)
        if (chunk := feed.receive()) is None:
            return
        if not isinstance(chunk, Chunk):
            raise CancelledError
        yield chunk


def portable(error: BaseException) -> OmniError:
    """Its own class may not survive the trip."""
    kinds = ContextLengthError, InputError, StageError, OmniError
    kind = next((kind for kind in kinds if isinstance(error, kind)), StageError)
    copy = kind(summarize(error))
    private_log.carry_description(error, copy)
    if kind is StageError:
        copy.add_note("In its worker:\n" + "".join(traceback.format_exception(error)))
    return copy
