"""Runs llama.cpp's own programs: its quantizer, its benchmark and its server."""

import json
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from omni_core.bench.http_client import PATIENCE_SECONDS, http_request
from omni_core.plugin import OmniError

FLASH_ATTENTION = {"llama.cpp": "on", "llama.cpp, no flash attention": "off"}
"""By contender, the value of `--flash-attn`. Either can be the faster on a CPU."""

_PROGRAMS = ("llama-quantize", "llama-bench", "llama-server")
_CONTEXT_PER_SLOT = 1024
_POLL_SECONDS = 0.1


def require_programs() -> None:
    """Refuses to go on unless llama.cpp is on the PATH."""
    missing = [program for program in _PROGRAMS if shutil.which(program) is None]
    if missing:
        raise OmniError(
            f"This suite needs {', '.join(missing)}. Build llama.cpp for this processor, and put "
            "its `bin` folder on the PATH."
        )


def quantize(source: Path, target: Path, file_type: str) -> None:
    """Writes a file of this type, such as "Q4_0", from a float16 one."""
    _output_of("llama-quantize", source, target, file_type)


def benchmark(
    model: Path, threads: int, flash_attention: str, prompt_tokens: int, new_tokens: int
) -> dict[str, float]:
    """Returns the tokens a second of "prefill" and of "decode", as llama-bench measures them."""
    sizes = ("--n-prompt", prompt_tokens, "--n-gen", new_tokens, "--repetitions", 1)
    settings = ("--threads", threads, "--flash-attn", flash_attention, "--output", "json")
    tests = json.loads(_output_of("llama-bench", "--model", model, *sizes, *settings))
    return {"prefill" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests}


@contextmanager
def server(model: Path, threads: int, flash_attention: str, slots: int) -> Iterator[str]:
    """Starts llama-server on loopback, with no prompt cache, and yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    command = ["llama-server", "--model", model, "--host", host, "--port", port, "--offline"]
    command += ["--threads", threads, "--flash-attn", flash_attention, "--log-disable"]
    command += ["--parallel", slots, "--ctx-size", slots * _CONTEXT_PER_SLOT]
    command += ["--no-cache-prompt", "--cache-ram", 0]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet) as process:
        try:
            _wait_until_healthy(process, f"{host}:{port}")
            yield f"{host}:{port}"
        finally:
            process.kill()


def likeliest_tokens(address: str, prompt: Sequence[int], count: int) -> list[int]:
    """Asks a llama-server which tokens are the likeliest to follow these."""
    body = {"prompt": list(prompt), "n_predict": 1, "n_probs": count, "temperature": 0}
    with http_request(address, "/completion", body) as response:
        # A token that is part of a character has no entry.
        positions = json.load(response).get("completion_probabilities", [])
    return [token["id"] for position in positions for token in position["top_logprobs"]]


def _wait_until_healthy(process: subprocess.Popen[bytes], address: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), http_request(address, "/health") as response:
            if response.status == HTTPStatus.OK:
                return
        time.sleep(_POLL_SECONDS)
    raise OmniError("llama-server did not start. Run it by hand on a GGUF file to see why.")


def _output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OmniError(f"{command[0]} failed: {done.stderr[-500:]}")
    return done.stdout
