"""Times omni's prefill and decode on a GGUF file, through `Omni`, in a process of its own."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from omni_core.api import Text
from omni_core.bench.pipeline_cases import PROMPTS, TOKENS
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.omni import Omni

LONG_PROMPT = " ".join(PROMPTS * 8)
"""This is a little over 512 tokens."""

_READS = 5


class OmniSession:
    """An OmniSession holds one loaded file in a `Worker`. Each method is one of its commands."""

    def __init__(self, model: Path, platform: str, threads: int) -> None:
        self._model = model
        self._platform = platform
        self._threads = threads

    def start(self) -> int:
        """Loads the model, and returns the number of tokens in the long prompt."""
        torch.set_num_threads(self._threads)
        # Each round asks the same, so a prefix cache would flatter it.
        self._omni = Omni(str(self._model), platform=self._platform, enable_prefix_caching=False)
        return self._prefill()[0]

    def time(self) -> dict[str, float]:
        """Returns the tokens a second of "prefill" and of "decode"."""
        tokens, seconds = self._prefill()
        arrivals = [time.perf_counter() for _ in self._stream(TOKENS + 1)]
        return {"prefill": tokens / seconds, "decode": TOKENS / (arrivals[-1] - arrivals[0])}

    def answer(self) -> list[int]:
        """Returns the tokens of its greedy answer to the first prompt."""
        return list(self._stream(TOKENS))

    def read_speed(self) -> float:
        """Returns the most bytes a second at which the platform reads as much as the file holds."""
        platform = open_platform(self._platform).platform
        memory = torch.ones(self._model.stat().st_size // 4, dtype=torch.float32)
        times = []
        for _ in range(_READS):
            started = time.perf_counter()
            platform.read_through(memory)
            times.append(time.perf_counter() - started)
        return memory.nbytes / min(times)

    def _prefill(self) -> tuple[int, float]:
        """Returns the long prompt's length, and the time from asking to the first token."""
        started = time.perf_counter()
        chunks = list(self._omni.stream(LONG_PROMPT, max_tokens=1, temperature=0))
        seconds = time.perf_counter() - started
        return max(chunk.prompt_tokens or 0 for chunk in chunks if isinstance(chunk, Text)), seconds

    def _stream(self, count: int) -> Iterator[int]:
        for chunk in self._omni.stream(
            PROMPTS[0], max_tokens=count, temperature=0, ignore_eos=True
        ):
            if isinstance(chunk, Text):
                yield from chunk.tokens
