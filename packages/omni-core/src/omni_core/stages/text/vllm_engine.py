"""The text engine for accelerators: vLLM, in a process group of its own (see `vllm_host`)."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

import psutil

from omni_core.api import OmniError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.selection import Selector
from omni_core.stages.text.engine import Deliver, NotReplayableError, Sampling, Tokens
from omni_core.stages.text.vllm_arguments import engine_arguments

_UNLESS_SET = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Otherwise it opens a socket towards a public address to find it.
    "VLLM_LOGGING_LEVEL": "WARNING",
}
_EXIT_SECONDS = 20
_STDERR = 2


class VllmEngine:
    """With `replayable: false`, a request that vLLM preempts fails with `NotReplayableError`, and
    none of its recomputed tokens is delivered."""

    def __init__(self, config: StageConfig, folder: Path, selector: Selector) -> None:
        arguments = engine_arguments(config.values, folder)
        if not find_spec("vllm"):
            raise OmniError(
                "This stage's engine is vLLM, which is not installed. Install `omni-core[vllm]`, "
                "or set `engine: embedded`."
            )
        replayable = config.values.get("replayable") is not False
        self._requests: dict[int, Deliver] = {}
        self._numbers = count()
        self._sending = threading.Lock()
        self._stopped = False
        self._connection, theirs = Pipe()
        host = [sys.executable, "-P", "-m", f"{__package__}.vllm_host"]
        path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with theirs:
            self._host = subprocess.Popen(
                [*host, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                env=_UNLESS_SET | os.environ | path,
                start_new_session=True,
            )
        try:
            self._send((arguments, selector.backend.device_type, replayable))
            self._effective = self._started() | {"replayable": replayable}
        except BaseException:
            self._end()
            raise
        self._reader = threading.Thread(target=self._read, name="omni-vllm", daemon=True)
        self._reader.start()

    @property
    def alive(self) -> bool:
        return not self._stopped

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        deliver: Deliver,
        cache_salt: str | None = None,
        media: Mapping[str, Any] | None = None,
    ) -> Callable[[], None]:
        """`media` is vLLM's `multi_modal_data`. The prompt has one placeholder for each item."""
        number = next(self._numbers)
        self._requests[number] = deliver
        self._send((number, (list(prompt), sampling, cache_salt, media)))
        if self._stopped:
            self._fail(number)

        def abort() -> None:
            if self._requests.pop(number, None):
                self._send((number, None))

        return abort

    def effective(self) -> Mapping[str, Any]:
        return dict(self._effective)

    def close(self) -> None:
        deadline = threading.Timer(_EXIT_SECONDS, self._kill)
        deadline.start()
        self._send(None)
        self._reader.join()
        deadline.cancel()

    def _started(self) -> dict[str, Any]:
        try:
            answer: dict[str, Any] | OmniError = self._connection.recv()
        except (EOFError, OSError):
            answer = OmniError("vLLM's process ended while it was starting. See its log above.")
        if isinstance(answer, OmniError):
            raise answer
        return answer

    def _send(self, message: object) -> None:
        with self._sending, suppress(OSError):  # The reader reports a host that has gone.
            self._connection.send(message)

    def _read(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._deliver(*self._connection.recv())
        finally:
            self._stopped = True
            self._end()
            for number in list(self._requests):
                self._fail(number)

    def _deliver(self, number: int, item: Tokens | OmniError | None) -> None:
        more = isinstance(item, Tokens) and not item.finish_reason
        if deliver := self._requests.get(number) if more else self._requests.pop(number, None):
            deliver(NotReplayableError() if item is None else item)

    def _fail(self, number: int) -> None:
        if deliver := self._requests.pop(number, None):
            # Not an OmniError: that would blame the request, and the stage would not be restarted.
            deliver(RuntimeError("vLLM's engine has stopped. If it failed, its log says why."))

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._host.pid, signal.SIGKILL)

    def _end(self) -> None:
        """Waits for the whole group, so that a successor finds the device's memory free."""
        self._kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while _runs(self._host.pid) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._host.wait()
        with self._sending:
            self._connection.close()


def _runs(group: int) -> bool:
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False
