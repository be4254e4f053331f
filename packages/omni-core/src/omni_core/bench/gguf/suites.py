"""Defines the suites that run omni and llama.cpp in turn, on files from llama.cpp's quantizer."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from omni_core.bench.gguf import llama_cpp, models
from omni_core.bench.gguf.omni_session import OmniSession
from omni_core.bench.http_client import ServerProcess, chat_body, http_request
from omni_core.bench.pipeline_cases import PROMPTS, TEXT_MODEL, TOKENS, chat_inputs
from omni_core.bench.suite import Result, Suite, SuiteRun, interleave
from omni_core.bench.tables import Columns, format_table
from omni_core.bench.worker import Worker
from omni_core.plugin import OmniError

_FILE_TYPES = ("Q8_0", "Q4_0")
_MEASURES = ("decode", "prefill", "eight at once")
_SETTLE_SECONDS = 0.2
_NO_PREFIX_CACHE = json.dumps({"0": {"enable_prefix_caching": False}})
# The two engines round differently, so a near tie may fall either way. A wrong model would almost
# never pick one of the other's likeliest few tokens.
_CHECKED_TOKENS = 12
_LIKELIEST = 5
_MAX_SHARE_UNLIKELY = 0.1


def _suite(name: str, save: Callable[[Path], None], rounds: int) -> Suite:
    def run_files(run: SuiteRun) -> Iterator[Result]:
        llama_cpp.require_programs()
        with tempfile.TemporaryDirectory() as folder:
            original = Path(folder, "F16.gguf")
            save(original)
            for file_type in _FILE_TYPES:
                model = Path(folder, f"{file_type}.gguf")
                llama_cpp.quantize(original, model, file_type)
                yield {"title": f"{name}, {file_type}"} | _compare(model, run, run.rounds or rounds)

    return Suite(run=run_files, table=_table)


def _compare(model: Path, run: SuiteRun, rounds: int) -> Result:
    """Measures the engines on one request, and then their servers on eight."""
    with closing(Worker(OmniSession(model, run.platform, run.threads))) as omni:
        prompt_tokens = omni.ask("start")
        answer = omni.ask("answer")
        contenders = {
            name: partial(llama_cpp.benchmark, model, run.threads, flash, prompt_tokens, TOKENS)
            for name, flash in llama_cpp.FLASH_ATTENTION.items()
        }
        contenders["omni"] = partial(omni.ask, "time")
        alone = interleave(contenders, rounds, _SETTLE_SECONDS)
        read_speed = omni.ask("read_speed")

    with ExitStack() as stack:
        addresses = {
            name: stack.enter_context(llama_cpp.server(model, run.threads, flash, len(PROMPTS)))
            for name, flash in llama_cpp.FLASH_ATTENTION.items()
        }
        error = _share_unlikely(answer, addresses["llama.cpp"])
        arguments = (model, "--platform", run.platform, "--stage-overrides", _NO_PREFIX_CACHE)
        addresses["omni"] = stack.enter_context(
            closing(ServerProcess(model.parent, *arguments))
        ).address
        clients = {name: partial(_eight_chats, address) for name, address in addresses.items()}
        interleave(clients, rounds=1)  # This warms them up.
        served = interleave(clients, rounds, _SETTLE_SECONDS)

    rows = {name: _summary(alone[name]) | _summary(served[name]) for name in contenders}
    rows["omni"]["error"] = error
    return {
        "contenders": rows,
        "max_error": _MAX_SHARE_UNLIKELY,
        "prompt_tokens": prompt_tokens,
        "file_bytes": model.stat().st_size,
        "read_bytes_per_s": read_speed,
    }


def _share_unlikely(answer: list[int], address: str) -> float:
    """Returns the share of omni's first tokens that are not among llama.cpp's likeliest."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    prompt = chat_inputs(tokenizer, PROMPTS[:1])["input_ids"][0].tolist()
    misses = []
    for index, token in enumerate(answer[:_CHECKED_TOKENS]):
        likeliest = llama_cpp.likeliest_tokens(address, prompt + answer[:index], _LIKELIEST)
        if likeliest:
            misses.append(token not in likeliest)
    return float(np.mean(misses)) if misses else 1.0


def _eight_chats(address: str) -> dict[str, float]:
    """Streams an answer to every prompt at once, and returns the tokens a second of them all."""
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        started = time.perf_counter()
        tokens = sum(threads.map(partial(_chat, address), PROMPTS))
        return {"eight at once": tokens / (time.perf_counter() - started)}


def _chat(address: str, prompt: str) -> int:
    """Streams one answer, and returns its number of tokens."""
    options = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
    body = chat_body(prompt, **options, stream_options={"include_usage": True})
    with http_request(address, "/v1/chat/completions", body) as response:
        events = [line.removeprefix(b"data: ") for line in response if line.strip()]
    usage = json.loads(events[-2]).get("usage") if len(events) > 1 else None
    if not usage or usage["completion_tokens"] != TOKENS:
        raise OmniError(f"A server did not give {TOKENS} tokens. It ended with {events[-2:]}.")
    return TOKENS


def _summary(rounds: list[dict[str, float]]) -> Result:
    row: Result = {}
    for measure in rounds[0]:
        speeds = [sample[measure] for sample in rounds]
        low, median, high = map(float, np.percentile(speeds, [25, 50, 75]))
        row[measure] = {"tokens_per_s": median, "spread": (high - low) / median, "all": speeds}
    return row


def _table(result: Result) -> str:
    rows = result["contenders"]

    def cell(measure: str, row: Result) -> str:
        return f"{row[measure]['tokens_per_s']:.1f} (spread {row[measure]['spread']:.0%})"

    def lead(measure: str) -> str:
        best = max(rows[name][measure]["tokens_per_s"] for name in llama_cpp.FLASH_ATTENTION)
        return f"{measure} {rows['omni'][measure]['tokens_per_s'] / best:.2f}x"

    columns: Columns = {measure: partial(cell, measure) for measure in _MEASURES}
    decode_bytes = rows["omni"]["decode"]["tokens_per_s"] * result["file_bytes"]
    read_bytes = result["read_bytes_per_s"]
    notes = [
        f"omni against the faster llama.cpp: {', '.join(map(lead, _MEASURES))}",
        f"omni's decode reads {decode_bytes / 1e9:.1f} GB/s, which is "
        f"{decode_bytes / read_bytes:.0%} of the best streaming read, {read_bytes / 1e9:.1f} GB/s",
    ]
    return format_table(f"{result['title']}, in tokens a second", rows, columns, notes)


REAL = _suite("SmolLM2-135M", models.save_real_model, rounds=9)
SEEDED = _suite("A seeded 1.6B model", models.save_seeded_model, rounds=3)
