"""Hosts vLLM's `AsyncLLM` in a process, and ends vLLM's own processes when its parent goes.

In the user's process, vLLM would run their script again in each child, edit their environment, log
to their standard output, and leave its core running after a SIGKILL. `vllm_messages` describes what
this process and its parent send each other.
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
from typing import Any

from omni_core.api import InputError, OmniError
from omni_core.config import private_log
from omni_core.mesh.channel import Channel, ClosedError
from omni_core.plugin.errors import summarize
from omni_core.stages.text.blocks import root_digest
from omni_core.stages.text.engine import NotReplayableError, Sampling, TokenDelivery
from omni_core.stages.text.vllm_adapter import LoraFolder
from omni_core.stages.text.vllm_arguments import (
    GRAMMAR_BACKEND,
    check_sampling,
    effective_settings,
    leave_room_beside_long_prompts,
    refuse_unknown,
    sampling_arguments,
    step_logprobs,
)
from omni_core.stages.text.vllm_messages import (
    AbortSequence,
    SequenceUpdate,
    StartVllm,
    SubmitSequence,
)
from omni_core.stages.text.vllm_slots import SequenceSlots

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 10
_LOGGING_ARGUMENTS = ("disable_log_stats", "enable_log_requests", "aggregate_engine_logging")
"""The engine arguments that are not part of vLLM's configuration."""


def engine_config(arguments: dict[str, Any]) -> Any:
    """Returns vLLM's configuration for these engine arguments, or refuses them by name."""
    import vllm

    refuse_unknown(arguments, [f.name for f in fields(vllm.AsyncEngineArgs)], vllm.__version__)
    try:
        config = vllm.AsyncEngineArgs(**arguments).create_engine_config()
    except (TypeError, ValueError) as error:
        raise InputError(f"vLLM refuses this stage's settings. {summarize(error)}") from None
    if "long_prefill_token_threshold" not in arguments:
        leave_room_beside_long_prompts(config)
    if config.structured_outputs_config.backend == "auto":
        config.structured_outputs_config.backend = GRAMMAR_BACKEND
    return config


class _Host:
    """Serves one engine to the parent. A thread reads its messages, and the event loop acts."""

    def __init__(self, channel: Channel, parent_pid: int) -> None:
        self._channel = channel
        self._parent_pid = parent_pid
        self._llm: Any = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._unsent: list[SequenceUpdate] = []
        self._proven_loras: set[int] = set()
        self._ending = False

    async def serve(self) -> None:
        """Starts vLLM, and serves requests until the parent goes or vLLM fails."""
        start: StartVllm = self._channel.receive()
        self._replayable = start.replayable
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._listen, args=[loop], daemon=True).start()
        try:
            self._llm = _start_vllm(start.arguments, start.device_type)
            private_log.start_if_requested()
            effective = effective_settings(self._llm.vllm_config)
            self._slots = SequenceSlots(effective["max_num_seqs"])
            self._channel.send(effective)
        except OmniError as error:
            self._channel.send(error)
            return
        except Exception as error:
            traceback.print_exc()
            self._channel.send(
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
        """Passes the parent's messages to the loop, and ends the process group after the last."""
        with suppress(ClosedError):
            for message in self._messages():
                loop.call_soon_threadsafe(self._handle, message)
        self._ending = True
        if self._llm:  # Shutting down in order also removes its sockets and shared memory.
            time.sleep(_GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)

    def _messages(self) -> Iterator[SubmitSequence | AbortSequence]:
        # A fork of the parent may keep the channel open, so the parent itself is watched too.
        while os.getppid() == self._parent_pid:
            if self._channel.poll(_POLL_SECONDS):
                message = self._channel.receive()
                if message is None:
                    return
                yield message

    def _handle(self, message: SubmitSequence | AbortSequence) -> None:
        sequence_id = message.sequence_id
        if isinstance(message, SubmitSequence):
            task = asyncio.create_task(self._answer(message))
            self._tasks[sequence_id] = task
            task.add_done_callback(lambda _: self._tasks.pop(sequence_id))
        elif sequence_id in self._tasks:
            self._tasks[sequence_id].cancel()  # vLLM aborts a request whose reader has gone.

    async def _answer(self, request: SubmitSequence) -> None:
        from vllm.exceptions import VLLMClientError

        try:
            await self._stream_tokens(request)
        except OmniError as error:
            self._send(request, error)
        except (ValueError, VLLMClientError) as error:
            self._send(request, InputError(f"vLLM refuses this request: {error}"))
        except Exception as error:
            cause = summarize(error.__cause__ or error)
            self._send(request, OmniError(f"vLLM failed this request ({cause})."))

    async def _stream_tokens(self, request: SubmitSequence) -> None:
        from vllm import TokensPrompt

        check_sampling(request.sampling, self._llm.vllm_config)
        sampling_params = _sampling_params(request.sampling)
        prompt = TokensPrompt(prompt_token_ids=request.prompt)
        if request.cache_salt is not None:  # As a digest, since vLLM takes an empty salt for none.
            prompt["cache_salt"] = root_digest(request.cache_salt).hex()
        if request.media:
            prompt["multi_modal_data"] = request.media
        async with self._slots.hold(hash((request.cache_salt, *request.prompt))):
            (rendered,) = await self._llm.renderer.render_cmpl_async([prompt])
            lora = await self._lora_request(request.lora) if request.lora else None
            outputs = self._llm.generate(
                rendered, sampling_params, str(request.sequence_id), lora_request=lora
            )
            async with aclosing(outputs):
                async for output in outputs:
                    # The count rises with the first output that follows the recomputation.
                    if not self._replayable and output.metrics.num_preemptions:
                        raise NotReplayableError
                    self._send(request, _tokens_of(output, request.sampling))

    async def _lora_request(self, folder: LoraFolder) -> Any:
        """Has vLLM load a new LoRA first, since one that failed in a step would end the engine."""
        from vllm.lora.request import LoRARequest

        lora = LoRARequest(*folder)
        if folder.number not in self._proven_loras:
            await self._llm.add_lora(lora)
            self._proven_loras.add(folder.number)
        return lora

    def _send(self, request: SubmitSequence, delivery: TokenDelivery | OmniError) -> None:
        if self._ending or self._llm.errored:
            return  # The parent fails all the sequences that are left.
        if not self._unsent:  # The tasks of the step's other sequences are ready, and run first.
            asyncio.get_running_loop().call_soon(self._send_updates)
        self._unsent.append(SequenceUpdate(request.sequence_id, delivery))

    def _send_updates(self) -> None:
        updates, self._unsent = self._unsent, []
        with suppress(ClosedError):
            self._channel.send(updates)


def _start_vllm(arguments: dict[str, Any], device_type: str) -> Any:
    from vllm.v1.engine.async_llm import AsyncLLM

    config = engine_config(arguments)
    built_for = config.device_config.device_type
    if built_for != device_type:
        raise InputError(
            f"This vLLM runs on {built_for!r} devices, and the stage's platform on "
            f"{device_type!r}. Install vLLM's build for that platform, or set `engine: embedded`."
        )
    log_arguments = {key: arguments[key] for key in _LOGGING_ARGUMENTS if key in arguments}
    return AsyncLLM.from_vllm_config(config, **log_arguments)


def _sampling_params(sampling: Sampling) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    structure = StructuredOutputsParams(grammar=sampling.grammar) if sampling.grammar else None
    return SamplingParams(
        **sampling_arguments(sampling),
        structured_outputs=structure,
        output_kind=RequestOutputKind.DELTA,
    )


def _tokens_of(output: Any, sampling: Sampling) -> TokenDelivery:
    (sample,) = output.outputs
    if sample.finish_reason not in (None, "stop", "length"):
        raise OmniError(f"vLLM ended this request early ({sample.finish_reason}). See its log.")
    cached = output.num_cached_tokens if sample.finish_reason else 0
    tokens = tuple(sample.token_ids)
    logprobs = []
    if sampling.logprobs is not None:
        for token, reported in zip(tokens, sample.logprobs, strict=True):
            logprobs.append(step_logprobs(token, reported, sampling.logprobs))
    return TokenDelivery(tokens, sample.finish_reason, cached or 0, logprobs=tuple(logprobs))


async def _main() -> None:
    descriptor, parent_pid = sys.argv[1:]
    channel = Channel.inherit(int(descriptor))
    # Only this process may hold the channel, or the parent would not see it die.
    os.register_at_fork(after_in_child=channel.close_in_fork)
    try:
        await _Host(channel, int(parent_pid)).serve()
    except Exception:
        logging.getLogger("omni_core").exception("vLLM's host failed.")
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    asyncio.run(_main())
