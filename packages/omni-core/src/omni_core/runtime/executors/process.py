"""Starts a replica in a worker process, and makes calls to it. `serving` is the worker's side."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from pickle import PicklingError

from omni_core.api import Chunk, InputError, Request
from omni_core.integrations.explain import KernelReport
from omni_core.mesh.channel import Channel, ClosedError
from omni_core.mesh.shared_memory import SharedMemory
from omni_core.plugin.errors import summarize
from omni_core.runtime import threads
from omni_core.runtime.executors.base import (
    Executor,
    ExecutorTask,
    Heartbeat,
    StageError,
    StageInfo,
    TaskOutput,
    raise_if_error,
)
from omni_core.runtime.executors.local import ReplicaSetup
from omni_core.runtime.executors.messages import (
    END_OF_UPSTREAM,
    ON_OWN_CHANNEL,
    UPSTREAM_FAILED,
    CheckCall,
    ChunkBatch,
    Credits,
    NewCall,
    ReportCall,
    RunCall,
    SleepCall,
    StopRun,
    WakeCall,
    unpack_chunk,
)
from omni_core.runtime.executors.placement import WorkerPlacement
from omni_core.runtime.executors.relay import CHECK_FOR_STOP, ChunkRelay, pass_on

_CLOSE_SECONDS = 5
_EXIT_STATUS_SECONDS = 1
_STDERR = 2


class ProcessExecutor(Executor):
    """A ProcessExecutor is the parent's handle on a replica in a worker process."""

    def __init__(
        self, setup: ReplicaSetup, placement: WorkerPlacement, memory: SharedMemory
    ) -> None:
        self._setup = setup
        self._memory = memory
        self._heartbeat = Heartbeat()
        self._is_serving = False
        self._cause_of_death: str | None = None
        self._open_calls: set[Channel] = set()
        self._run_numbers = count()
        self._relays: dict[int, ChunkRelay] = {}
        """By number, the runs that have not ended."""
        self._close_lock = threading.Lock()
        self._cleanup = ExitStack()
        try:
            self._process = self._spawn(placement)
        except BaseException:
            self._cleanup.close()
            raise
        self.pid: int | None = self._process.pid

    def start(self) -> StageInfo:
        with self._noticing_death():
            self._control.send(self._setup)
            info: StageInfo = raise_if_error(self._control.receive())
        self._is_serving = True
        threading.Thread(target=self._read_control, name="omni-relay", daemon=True).start()
        return info

    def check(self, request: Request) -> None:
        with self._call(CheckCall(_with_absolute_input(request))) as channel:
            raise_if_error(channel.receive())

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: TaskOutput) -> None:
        call = RunCall(
            replace(task, request=_with_absolute_input(task.request)), upstream is not None
        )
        number = next(self._run_numbers)
        relay = ChunkRelay(emit, self._setup.config.supervision.max_queued_chunks, unpack_chunk)
        emit(CHECK_FOR_STOP)  # From here on, the relay hears of a stop.
        failures: list[BaseException] = []
        with ExitStack() as cleanup:
            cleanup.callback(failures.clear)  # Their tracebacks hold this frame, and chunks.
            self._relays[number] = relay
            cleanup.callback(self._relays.pop, number)
            channel = cleanup.enter_context(self._call(call, number))
            if upstream is not None:
                threads.run_soon(partial(_feed_upstream, channel.open(), upstream, failures))
            try:
                reply = self._work_off_backlog(number, channel, failures)
            except BaseException:
                self._tell(StopRun(number))
                raise
            raise_if_error(failures[0] if failures else reply)

    def heartbeat(self) -> Heartbeat:
        if self._cause_of_death:
            raise StageError(self._cause_of_death)
        return self._heartbeat

    def kernel_reports(self) -> list[KernelReport]:
        with self._call(ReportCall()) as channel:
            reports: list[KernelReport] = raise_if_error(channel.receive())
        return reports

    def sleep(self) -> int:
        with self._call(SleepCall()) as channel:
            freed_bytes: int = raise_if_error(channel.receive())
        return freed_bytes

    def wake(self) -> None:
        with self._call(WakeCall()) as channel:
            raise_if_error(channel.receive())

    def close(self, hung: bool = False) -> None:
        with self._close_lock:
            for channel in (self._control, *self._open_calls.copy()):
                channel.hang_up()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSE_SECONDS if self._is_serving and not hung else 0)
            if self._process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            self._cleanup.close()  # Closing the lifeline ends any children that it has left.

    def _spawn(self, placement: WorkerPlacement) -> "subprocess.Popen[bytes]":
        """Starts the worker with a control channel, and a lifeline: a pipe that it dies without."""
        self._control, workers_control = Channel.pair(self._memory)
        self._cleanup.enter_context(self._control)
        workers_lifeline, lifeline = os.pipe()
        self._cleanup.callback(os.close, lifeline)
        descriptors = (workers_control.fileno(), workers_lifeline)
        arguments = map(str, descriptors + placement.cores)
        python_path = os.pathsep.join(filter(None, sys.path))
        try:
            return subprocess.Popen(
                [sys.executable, "-Pm", f"{__package__}.worker", *arguments],
                env=os.environ | {"PYTHONPATH": python_path} | dict(placement.environment),
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # Only results go to stdout.
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent, which cancels in good order.
            )
        finally:
            workers_control.close()
            os.close(workers_lifeline)

    def _work_off_backlog(
        self, number: int, channel: Channel, failures: list[BaseException]
    ) -> object:
        """Emits the chunks that `_read_control` has left to this thread, and returns the reply."""
        relay = self._relays[number]
        while True:
            item = relay.backlog.get()
            if item is ON_OWN_CHANNEL:
                message = channel.receive()
                if not isinstance(message, Chunk):
                    return message
            else:
                message = item if item is CHECK_FOR_STOP else unpack_chunk(item)
            try:
                relay.output(message)
            except BaseException as error:
                if not failures:
                    failures.append(error)
                self._tell(StopRun(number))
            del message  # Its shared memory can then go back.
            if item is CHECK_FOR_STOP:
                continue
            # A large chunk has taken all of the run's credit.
            if relay.count_passed_on() or item is ON_OWN_CHANNEL:
                self._tell(Credits({number: relay.passed_on}))
            relay.release()

    def _read_control(self) -> None:
        """Takes the worker's heartbeats, and the chunks of all its runs, until it has gone."""
        try:
            with suppress(StageError), self._noticing_death():
                while True:
                    match self._control.receive():
                        case ChunkBatch(items):
                            if credits := pass_on(items, self._relays):
                                self._tell(Credits(credits))
                        case Heartbeat() as heartbeat:
                            self._heartbeat = heartbeat
                            self._memory.release_if_idle()
                        case error:  # The stage has failed, but its runs may still reply.
                            self._cause_of_death = str(error)
        finally:
            self._control.hang_up()  # So that no run can begin from here on.
            for relay in self._relays.copy().values():
                relay.receive(ON_OWN_CHANNEL)  # There it finds that the worker has gone.

    def _tell(self, message: Credits | StopRun) -> None:
        with suppress(ClosedError):  # `_read_control` reports a worker that has gone.
            self._control.send(message)

    @contextmanager
    def _call(
        self,
        call: CheckCall | RunCall | ReportCall | SleepCall | WakeCall,
        run_number: int | None = None,
    ) -> Iterator[Channel]:
        """Sends a call on a new channel, and gives that channel for the replies."""
        with (
            self._noticing_death(),
            self._control.open(NewCall(run_number)) as channel,
            ExitStack() as cleanup,
        ):
            self._open_calls.add(channel)
            cleanup.callback(self._open_calls.discard, channel)
            try:
                channel.send(call)
            except (PicklingError, TypeError, AttributeError) as error:
                raise InputError(
                    f"This request cannot be sent to a worker process ({summarize(error)}). Give "
                    "a path or bytes in place of a file, and no function."
                ) from error
            yield channel

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        """Turns a closed channel into a `StageError` that says how the worker ended."""
        try:
            yield
        except ClosedError:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_STATUS_SECONDS)
            self._cause_of_death = f"its process {_describe_exit(self._process.returncode)}"
            raise StageError(self._cause_of_death) from None


def _with_absolute_input(request: Request) -> Request:
    """Makes an input's path absolute. The caller may have changed folder since the worker began."""
    path = request.input
    if isinstance(path, str | Path) and os.path.isfile(path):  # noqa: PTH113
        return replace(request, input=type(path)(Path(path).absolute()))
    return request


def _feed_upstream(feed: Channel, upstream: Iterator[Chunk], failures: list[BaseException]) -> None:
    """Sends each chunk when the worker asks for it. If reading one fails, `failures` says why."""
    with suppress(ClosedError), feed:
        ending: bool | None = END_OF_UPSTREAM
        try:
            feed.receive()
            for chunk in upstream:
                feed.send(chunk)
                del chunk  # Its shared memory can then go back.
                feed.receive()
        except ClosedError:
            return
        except BaseException as error:
            failures.append(error.with_traceback(None))
            ending = UPSTREAM_FAILED
        threads.offer_this_thread()
        feed.send(ending)


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"exited with code {status}"
    hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status}{hint}"
