"""A replica in a worker process, as its parent sees it."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from pickle import PicklingError
from typing import Any

from omni_core.api import Chunk, InputError, Request
from omni_core.config.deploy.resolved import ConnectorConfig, StageConfig
from omni_core.plugin.errors import summarize
from omni_core.runtime.connectors.shared_memory import SharedMemory
from omni_core.runtime.executors.base import Emit, ExecutorTask, StageError, StageInfo
from omni_core.runtime.executors.channel import Channel, ClosedError
from omni_core.runtime.executors.placement import Placement

_GRACE_SECONDS = 5


class ProcessExecutor:
    def __init__(
        self,
        config: StageConfig,
        readers: Mapping[int, ConnectorConfig],
        platform: str,
        placement: Placement,
        memory: SharedMemory,
        expected: Request | None = None,
    ) -> None:
        self._setup, self._memory = (config, readers, platform, expected), memory
        self._beats, self._is_serving = 0, False
        self._death: str | None = None
        self._calls: set[Channel] = set()
        self._closing = threading.Lock()
        near, far = socket.socketpair()
        watched, lifeline = os.pipe()
        self._control, self._held = Channel(near, memory), ExitStack()
        self._held.enter_context(self._control)
        self._held.callback(os.close, lifeline)
        ends = far.fileno(), watched
        path = os.pathsep.join(filter(None, sys.path))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", f"{__package__}.worker", *map(str, ends + placement.cores)],
                env=os.environ | {"PYTHONPATH": path} | dict(placement.environment),
                stdin=subprocess.DEVNULL,
                stdout=2,  # Only results go to stdout.
                pass_fds=ends,
                start_new_session=True,  # Ctrl-C is for the parent, which cancels in good order.
            )
        except BaseException:
            self._held.close()
            raise
        finally:
            far.close()
            os.close(watched)
        self.pid: int | None = self._process.pid

    def start(self) -> StageInfo:
        with self._watching():
            self._control.send(self._setup)
            about: StageInfo = unless_error(self._control.receive())
        self._is_serving = True
        threading.Thread(target=self._listen, name="omni-pulse", daemon=True).start()
        return about

    def check(self, request: Request) -> None:
        with self._call(_anchored(request)) as call:
            unless_error(call.receive())

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: Emit) -> None:
        task = replace(task, request=_anchored(task.request))
        failures: list[BaseException] = []
        with self._call((task, upstream is not None)) as call, ExitStack() as stack:
            stack.callback(failures.clear)  # Their tracebacks hold this frame, and chunks.
            if upstream is not None:
                feeding = call.open(), upstream, failures
                threading.Thread(target=_feed, args=feeding, name="omni-feed", daemon=True).start()
            while isinstance(message := call.receive(), Chunk):
                try:
                    emit(message)
                except BaseException as error:
                    failures.append(error)
                del message  # Its shared memory can then go back.
                call.send(not failures)
            unless_error(failures[0] if failures else message)

    def pulse(self) -> int:
        if self._death:
            raise StageError(self._death)
        return self._beats

    def close(self, hung: bool = False) -> None:
        with self._closing:
            for channel in (self._control, *self._calls.copy()):
                channel.hang_up()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS if self._is_serving and not hung else 0)
            if self._process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            self._held.close()  # The lifeline ends any children that it has left.

    def _listen(self) -> None:
        try:
            with self._watching():
                while True:
                    self._beats = unless_error(self._control.receive())
                    self._memory.rest()
        except StageError as error:
            self._death = str(error)

    @contextmanager
    def _call(self, message: object) -> Iterator[Channel]:
        with self._watching(), self._control.open() as call, ExitStack() as stack:
            self._calls.add(call)
            stack.callback(self._calls.discard, call)
            try:
                call.send(message)
            except (PicklingError, TypeError, AttributeError) as error:
                raise InputError(
                    f"This request cannot be sent to a worker process ({summarize(error)}). Give "
                    "a path or bytes in place of a file, and no function."
                ) from error
            yield call

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except ClosedError:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self._death = f"its process {_ending(self._process.returncode)}"
            raise StageError(self._death) from None


def _anchored(request: Request) -> Request:
    """The caller may have changed folder since the worker started."""
    if isinstance(path := request.input, str | Path) and os.path.isfile(path):  # noqa: PTH113
        return replace(request, input=type(path)(Path(path).absolute()))
    return request


def _feed(feed: Channel, upstream: Iterator[Chunk], failures: list[BaseException]) -> None:
    with suppress(ClosedError), feed:
        while True:
            feed.receive()
            try:
                feed.send(next(upstream, None))
            except ClosedError:
                return
            except BaseException as error:
                failures.append(error.with_traceback(None))
                feed.send(False)


def unless_error(message: Any) -> Any:
    if not isinstance(message, BaseException):
        return message
    try:
        raise message
    finally:
        del message  # Its traceback holds this frame.


def _ending(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"exited with code {status}"
    hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status}{hint}"
