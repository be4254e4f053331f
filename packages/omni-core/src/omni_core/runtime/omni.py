"""`Omni`: a loaded model that answers requests."""

import gc
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from omni_core.api import Chunk, InputError, OmniError, Request
from omni_core.config.options import MAX_SAMPLES, MAX_SEED, clean_options, text, whole_number
from omni_core.config.settings import resolve
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.result import Result
from omni_core.stages.diffusion import DiffusionStage

Prompts = str | Sequence[str] | None


class _CancelledError(Exception):
    pass


class Omni:
    """Loads a diffusers pipeline, by Hugging Face id or folder, on the best platform here.

    Settings: `platform`, `dtype`, `attention`, `graph_capture`, `offload`, `max_memory`,
    `vae_tiling`, `lora`, `cache`, `trust_remote_code` and `allow_pickle`.
    Requests from several threads run one after another.
    """

    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, deploy: Any = None, **settings: Any
    ) -> None:
        if deploy is not None:
            raise InputError("`deploy` is not available in this release. Give a model instead.")
        if not isinstance(model, str | os.PathLike):
            raise InputError("Give a model: a Hugging Face id or a folder.")
        self._open(os.fspath(model), settings)

    @classmethod
    def _for_command(cls, model: str, settings: dict[str, Any], expected: Request) -> Self:
        omni = cls.__new__(cls)
        omni._open(model, settings, expected)
        return omni

    def _open(self, model: str, settings: dict[str, Any], expected: Request | None = None) -> None:
        self._selector = open_platform(resolve(settings).platform)
        defaults = self._selector.backend.defaults
        resolved = resolve(settings, defaults, command_line=expected is not None)
        if resolved.attention is not None:
            self._selector.named("attention", resolved.attention)
        self._stage = DiffusionStage(model, resolved, self._selector.platform, expected)
        self._lock = threading.RLock()
        self._closed = False

    def generate(
        self,
        prompt: Prompts = None,
        *,
        input: Any = None,
        n: int = 1,
        seed: int | None = None,
        **options: Any,
    ) -> list[Result]:
        """Returns a list with one result for each prompt, each holding `n` samples.

        Sample i draws from `torch.Generator("cpu").manual_seed(seed + i)`. Options are `size`,
        `scheduler`, `fps`, `lora` and the pipeline's own arguments, such as `num_inference_steps`.
        """
        return self._run(self._requests(prompt, input, n, seed, options), lambda chunk: None)

    def stream(
        self,
        prompt: Prompts = None,
        *,
        input: Any = None,
        n: int = 1,
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[Chunk]:
        """Like `generate`, but yields chunks as they come. Closing it stops within a step."""
        return self._stream(self._requests(prompt, input, n, seed, options))

    def close(self) -> None:
        """Stops any request at its next step, and releases the model."""
        self._closed = True
        with self._lock:
            self._stage.close()
        gc.collect()  # A patched module and its patch refer to each other.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _pipeline(self) -> Any:
        self._check_open()
        return self._stage.pipeline

    def _check_open(self) -> None:
        if self._closed:
            raise OmniError("This Omni is closed. Create a new one.")

    def _requests(
        self, prompt: Prompts, input: Any, n: int, seed: int | None, options: dict[str, Any]
    ) -> list[Request]:
        """All are checked before any runs."""
        prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        n = whole_number("n", n, 1, MAX_SAMPLES)
        seed = secrets.randbelow(2**31) if seed is None else whole_number("seed", seed, 0, MAX_SEED)
        options = clean_options(options)
        texts = [None if own is None else text("prompt", own) for own in prompts]
        requests = [
            Request(prompt=own, input=input, n=n, seed=seed, options=options) for own in texts
        ]
        with self._lock:
            self._check_open()
            for request in requests:
                self._stage.check(request)
        return requests

    def _run(self, requests: list[Request], listener: Callable[[Chunk], None]) -> list[Result]:
        results: list[Result] = []

        def emit(chunk: Chunk) -> None:
            self._check_open()
            results[-1]._add(chunk)
            listener(replace(chunk, request=len(results) - 1))

        for request in requests:
            with self._lock:
                self._check_open()
                started = time.perf_counter()
                results.append(Result(seed=request.seed))
                self._stage.run(request, emit)
                results[-1].timings["total"] = time.perf_counter() - started
        return results

    def _stream(self, requests: list[Request]) -> Iterator[Chunk]:
        # Unbounded, so that a reader who pauses or starts another request never holds the model.
        chunks: queue.SimpleQueue[Chunk | BaseException | None] = queue.SimpleQueue()
        cancelled = threading.Event()

        def send(chunk: Chunk) -> None:
            if cancelled.is_set() or not threading.main_thread().is_alive():
                raise _CancelledError
            chunks.put(chunk)

        def work() -> None:
            try:
                self._run(requests, send)
                chunks.put(None)
            except BaseException as error:
                chunks.put(error)

        worker = threading.Thread(target=work, name="omni-stream")
        worker.start()
        try:
            while (item := chunks.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield item
        finally:
            cancelled.set()
            worker.join()
