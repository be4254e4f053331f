"""The process that holds vLLM's `AsyncLLM`, and ends vLLM's own processes when its parent goes.

In the user's process, vLLM would run their script again in each child, edit their environment, log
to their standard output, and leave its core running after a SIGKILL.

It receives the start-up arguments, and answers with the effective settings or an error. Then it
receives `(number, request)`, `(number, None)` to abort, or `None` to end. It sends
`(number, Tokens or error)`, or `(number, None)` for a request that cannot be replayed.
"""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import aclosing, suppress
from dataclasses import fields
from multiprocessing.connection import Connection
from typing import Any

from omni_core.api import InputError, OmniError
from omni_core.config import private_log
from omni_core.plugin.errors import summarize
from omni_core.stages.text.blocks import root_digest
from omni_core.stages.text.engine import Sampling, Tokens
from omni_core.stages.text.vllm_arguments import (
    effective_settings,
    leave_room_beside_long_prompts,
    refuse_unknown,
    sampling_arguments,
)
from omni_core.stages.text.vllm_slots import SequenceSlots

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 10
_LOGGING = ("disable_log_stats", "enable_log_requests", "aggregate_engine_logging")
"""Engine arguments that are not part of the configuration."""


def engine_config(arguments: dict[str, Any]) -> Any:
    import vllm

    refuse_unknown(arguments, [f.name for f in fields(vllm.AsyncEngineArgs)], vllm.__version__)
    try:
        config = vllm.AsyncEngineArgs(**arguments).create_engine_config()
    except (TypeError, ValueError) as error:
        raise InputError(f"vLLM refuses this stage's settings. {summarize(error)}") from None
    if "long_prefill_token_threshold" not in arguments:
        leave_room_beside_long_prompts(config)
    return config


class _Host:
    def __init__(self, connection: Connection, parent: int) -> None:
        self._connection = connection
        self._parent = parent
        self._llm: Any = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._ending = False

    async def serve(self) -> None:
        arguments, device_type, self._replayable = self._connection.recv()
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._listen, args=[loop], daemon=True).start()
        try:
            self._llm = _start(arguments, device_type)
            private_log.start_if_requested()
            effective = effective_settings(self._llm.vllm_config)
            self._places = SequenceSlots(effective["max_num_seqs"])
            self._connection.send(effective)
        except OmniError as error:
            self._connection.send(error)
            return
        except Exception as error:
            traceback.print_exc()
            self._connection.send(
                OmniError(
                    f"vLLM could not start ({summarize(error)}). Its log is above. Check that it "
                    "was built for this device, or set `engine: embedded`."
                )
            )
            return
        while not (self._ending or self._llm.errored):
            await asyncio.sleep(_POLL_SECONDS)
        self._ending = True
        self._llm.shutdown()

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(EOFError, OSError):
            for message in self._messages():
                loop.call_soon_threadsafe(self._take, *message)
        self._ending = True
        if self._llm:  # Shutting down in order also removes its sockets and shared memory.
            time.sleep(_GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)

    def _messages(self) -> Iterator[Any]:
        while os.getppid() == self._parent:  # A fork of the parent may keep the connection open.
            if self._connection.poll(_POLL_SECONDS):
                if (message := self._connection.recv()) is None:
                    return
                yield message

    def _take(
        self, number: int, request: tuple[list[int], Sampling, str | None, Any] | None
    ) -> None:
        if request:
            self._tasks[number] = asyncio.create_task(self._answer(number, *request))
            self._tasks[number].add_done_callback(lambda _: self._tasks.pop(number))
        elif task := self._tasks.get(number):
            task.cancel()  # vLLM aborts a request whose reader has gone.

    async def _answer(
        self, number: int, prompt: list[int], sampling: Sampling, cache_salt: str | None, media: Any
    ) -> None:
        from vllm import SamplingParams, TokensPrompt
        from vllm.exceptions import VLLMClientError
        from vllm.sampling_params import RequestOutputKind

        def send(item: Tokens | OmniError | None) -> None:
            if not (self._ending or self._llm.errored):  # The parent fails all that are left.
                with suppress(OSError):
                    self._connection.send((number, item))

        try:
            how = SamplingParams(
                **sampling_arguments(sampling), output_kind=RequestOutputKind.DELTA
            )
            given = TokensPrompt(prompt_token_ids=prompt)
            if cache_salt is not None:  # As a digest, since vLLM takes an empty salt for none.
                given["cache_salt"] = root_digest(cache_salt).hex()
            if media:
                given["multi_modal_data"] = media
            async with self._places.hold(hash((cache_salt, *prompt))):
                (rendered,) = await self._llm.renderer.render_cmpl_async([given])
                async with aclosing(self._llm.generate(rendered, how, str(number))) as outputs:
                    async for output in outputs:
                        # The count rises with the first output that follows the recomputation.
                        if not self._replayable and output.metrics.num_preemptions:
                            return send(None)
                        send(_tokens(output))
        except OmniError as error:
            send(error)
        except (ValueError, VLLMClientError) as error:
            send(InputError(f"vLLM refuses this request: {error}"))
        except Exception as error:
            send(OmniError(f"vLLM failed this request ({summarize(error.__cause__ or error)})."))


def _start(arguments: dict[str, Any], device_type: str) -> Any:
    from vllm.v1.engine.async_llm import AsyncLLM

    config = engine_config(arguments)
    if (found := config.device_config.device_type) != device_type:
        raise InputError(
            f"This vLLM runs on {found!r} devices, and the stage's platform on {device_type!r}. "
            "Install vLLM's build for that platform, or set `engine: embedded`."
        )
    log_arguments = {key: arguments[key] for key in _LOGGING if key in arguments}
    return AsyncLLM.from_vllm_config(config, **log_arguments)


def _tokens(output: Any) -> Tokens:
    (sample,) = output.outputs
    if sample.finish_reason not in (None, "stop", "length"):
        raise OmniError(f"vLLM ended this request early ({sample.finish_reason}). See its log.")
    cached = output.num_cached_tokens if sample.finish_reason else 0
    return Tokens(tuple(sample.token_ids), sample.finish_reason, cached or 0)


async def _main() -> None:
    connection = Connection(int(sys.argv[1]))
    # Only this process may hold it, or the parent would not see it die.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    try:
        await _Host(connection, parent=int(sys.argv[2])).serve()
    except Exception:
        logging.getLogger("omni_core").exception("vLLM's host failed.")
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    asyncio.run(_main())
