"""Runs a text stage on vLLM, which `vllm_host` keeps in a process group of its own."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from omni_core.api import OmniError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.selection import Selector
from omni_core.mesh.channel import Channel, ClosedError
from omni_core.stages.text.engine import Deliver, Engine, Sampling, TokenDelivery
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.matcher import GrammarMatcher, unfinished_answer
from omni_core.stages.text.vllm_adapter import VllmAdapter
from omni_core.stages.text.vllm_arguments import engine_arguments
from omni_core.stages.text.vllm_messages import (
    AbortSequence,
    SequenceUpdate,
    StartVllm,
    SubmitSequence,
)

_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Otherwise it opens a socket towards a public address to find it.
    "VLLM_LOGGING_LEVEL": "WARNING",
}
_EXIT_SECONDS = 20
_EXIT_POLL_SECONDS = 0.05
_STDERR = 2


class VllmEngine(Engine):
    """A VllmEngine is the `Engine` that forwards its requests to vLLM, in a child process.

    With `replayable: false`, a request that vLLM preempts fails with `NotReplayableError`, and
    none of its recomputed tokens is delivered.
    """

    def __init__(
        self,
        config: StageConfig,
        folder: Path,
        selector: Selector,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        self._grammars = grammars
        arguments = engine_arguments(config.values, folder)
        if not find_spec("vllm"):
            raise OmniError(
                "This stage's engine is vLLM, which is not installed. Install `omni-core[vllm]`, "
                "or set `engine: embedded`."
            )
        replayable = config.values.get("replayable") is not False
        self._receivers: dict[int, Deliver] = {}
        """By the id of each unfinished sequence, the function that takes its tokens."""
        self._sequence_ids = count()
        self._stopped = False
        self._channel, host_end = Channel.pair()
        with host_end:
            self._host = _spawn_host(host_end.fileno())
        try:
            self._send(StartVllm(arguments, selector.backend.device_type, replayable))
            self._effective = self._wait_until_started() | {"replayable": replayable}
        except BaseException:
            self._kill_and_wait()
            raise
        self._reader = threading.Thread(target=self._read_updates, name="omni-vllm", daemon=True)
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
        """Starts an answer, and returns the function that aborts it.

        `media` is vLLM's `multi_modal_data`. The prompt has one placeholder for each item of it.
        """
        if sampling.grammar and self._grammars:
            deliver = _checking(self._grammars.matcher(sampling.grammar), deliver)
        sequence_id = next(self._sequence_ids)
        self._receivers[sequence_id] = deliver
        lora = sampling.lora.folder if isinstance(sampling.lora, VllmAdapter) else None
        sampling = replace(sampling, lora=None)
        self._send(SubmitSequence(sequence_id, list(prompt), sampling, cache_salt, media, lora))
        if self._stopped:  # The reader may have failed the others before this one was added.
            self._fail(sequence_id)

        def abort() -> None:
            if self._receivers.pop(sequence_id, None):
                self._send(AbortSequence(sequence_id))

        return abort

    def effective(self) -> Mapping[str, Any]:
        return dict(self._effective)

    def close(self) -> None:
        """Asks the host to end, and kills it if that takes too long."""
        deadline = threading.Timer(_EXIT_SECONDS, self._kill)
        deadline.start()
        self._send(None)
        self._reader.join()
        deadline.cancel()

    def _wait_until_started(self) -> dict[str, Any]:
        try:
            answer: dict[str, Any] | OmniError = self._channel.receive()
        except ClosedError:
            answer = OmniError("vLLM's process ended while it was starting. See its log above.")
        if isinstance(answer, OmniError):
            raise answer
        return answer

    def _send(self, message: object) -> None:
        with suppress(ClosedError):  # The reader reports a host that has gone.
            self._channel.send(message)

    def _read_updates(self) -> None:
        """Delivers updates until the host goes, and then fails every unfinished sequence."""
        try:
            with suppress(ClosedError):
                while True:
                    for update in self._channel.receive():
                        self._deliver(update)
        finally:
            self._stopped = True
            self._kill_and_wait()
            for sequence_id in list(self._receivers):
                self._fail(sequence_id)

    def _deliver(self, update: SequenceUpdate) -> None:
        sequence_id, delivery = update
        if isinstance(delivery, TokenDelivery) and not delivery.finish_reason:
            deliver = self._receivers.get(sequence_id)
        else:
            deliver = self._receivers.pop(sequence_id, None)
        if deliver:
            deliver(delivery)

    def _fail(self, sequence_id: int) -> None:
        deliver = self._receivers.pop(sequence_id, None)
        if deliver:
            # An OmniError would count as the request's fault, and the stage would not be restarted.
            deliver(RuntimeError("vLLM's engine has stopped. If it failed, its log says why."))

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._host.pid, signal.SIGKILL)

    def _kill_and_wait(self) -> None:
        """Ends the host's whole group, so that a successor finds the device's memory free."""
        self._kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while _has_live_process(self._host.pid) and time.monotonic() < deadline:
            time.sleep(_EXIT_POLL_SECONDS)
        self._host.wait()
        self._channel.close()


def _checking(matcher: GrammarMatcher, deliver: Deliver) -> Deliver:
    """Returns a `deliver` that fails an answer which stops without having followed its grammar.

    vLLM's settings can hold a grammar back, and its matcher allows the end token once it fails.
    """
    answer: list[int] = []

    def check_and_deliver(delivery: TokenDelivery | BaseException) -> None:
        if isinstance(delivery, TokenDelivery):
            answer.extend(delivery.ids)
            if delivery.finish_reason == "stop" and not matcher.can_end_after(answer[:-1]):
                delivery = unfinished_answer("vLLM ended it early")
        deliver(delivery)

    return check_and_deliver


def _spawn_host(channel_descriptor: int) -> subprocess.Popen[bytes]:
    """Starts `vllm_host` as the leader of a new process group, with its output on our stderr."""
    command = [sys.executable, "-P", "-m", f"{__package__}.vllm_host"]
    python_path = os.pathsep.join(entry for entry in sys.path if entry)
    return subprocess.Popen(
        [*command, str(channel_descriptor), str(os.getpid())],
        pass_fds=[channel_descriptor],
        stdin=subprocess.DEVNULL,
        stdout=_STDERR,
        env=_DEFAULT_ENVIRONMENT | os.environ | {"PYTHONPATH": python_path},
        start_new_session=True,
    )


def _has_live_process(group: int) -> bool:
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False
