"""The server's suites: real models served beside the same in process, a crowd, and a soak."""

import base64
import io
import json
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from omni_core.api import Text
from omni_core.bench import load, pipelines
from omni_core.bench.http_client import Server, ask, chat_body, chat_pieces
from omni_core.bench.pipeline_cases import PICTURE_MODEL, PROMPTS, TEXT_MODEL, TOKENS, Run
from omni_core.runtime.omni import Omni

Result = dict[str, Any]

SUITES = ("served", "crowd", "soak")
_EXACTLY: dict[str, Any] = {"min_tokens": TOKENS, "max_tokens": TOKENS}
_STEPS: dict[str, Any] = {"num_inference_steps": 10}


def _chat_here(omni: Omni, number: int) -> str:
    chunks = omni.stream(PROMPTS[number], **_EXACTLY)
    return "".join(chunk.text for chunk in chunks if isinstance(chunk, Text))


def _chat_served(address: str, number: int) -> str:
    with ask(address, "/v1/chat/completions", chat_body(PROMPTS[number], **_EXACTLY)) as response:
        return "".join(chat_pieces(response))


def _picture_here(omni: Omni, number: int) -> Any:
    return np.array(omni.generate(seed=number, **_STEPS)[0].images[0])


def _picture_served(address: str, number: int) -> Any:
    body = {"prompt": "", "seed": number, **_STEPS}
    with ask(address, "/v1/images/generations", body) as response:
        data = base64.b64decode(json.load(response)["data"][0]["b64_json"])
    return np.array(Image.open(io.BytesIO(data)))


_CHAT, _PICTURE = (
    (TEXT_MODEL, _chat_here, _chat_served),
    (PICTURE_MODEL, _picture_here, _picture_served),
)
_WORK = {
    f"SmolLM2, {TOKENS} tokens streamed, one request": (1, *_CHAT),
    f"SmolLM2, {TOKENS} tokens streamed, eight at once": (8, *_CHAT),
    "ddpm-cifar10-32, 10 steps, eight at once": (8, *_PICTURE),
}


def _at_once(request: Callable[[int], Any], count: int) -> Run:
    threads = ThreadPoolExecutor(count)

    def run() -> Result:
        answers = list(threads.map(request, range(count)))
        return {"output": answers if isinstance(answers[0], str) else np.array(answers)}

    return run


def _here(model: str, platform: str, request: Callable[..., Any], count: int) -> Run:
    return _at_once(partial(request, Omni(model, platform=platform)), count)


def _served(folder: Path, platform: str, threads: int, rounds: int) -> Iterator[Result]:
    for title, (count, model, here, served) in _WORK.items():
        with closing(Server(folder, model, "--platform", platform)) as server:
            contenders = {
                "in process": partial(_here, model, platform, here, count),
                "omni": partial(_at_once, partial(served, server.address), count),
            }
            rows = pipelines.race(contenders, threads, rounds)
        yield {"title": f"{title}, served", "contenders": rows}


def run_suite(name: str, platform: str, threads: int, rounds: int | None) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as own:
        if name == "served":
            yield from _served(Path(own), platform, threads, rounds or 15)
        elif name == "crowd":
            title = "200 clients at once, on a light stage"
            yield {"title": title, **load.crowd(Path(own), platform, 200, rounds or 10)}
        else:
            title = "2,000 requests, a tenth dropped midway, a worker killed every 200"
            yield {"title": title, **load.soak(Path(own), platform, 2000, 200)}


def table(result: Result) -> str:
    if "contenders" in result:
        return pipelines.table(result)
    counts = dict.fromkeys(load.FAULTS, 0) | result["outcomes"]
    lines = [f"\n{result['title']}", "  " + ", ".join(f"{k}: {n}" for k, n in counts.items())]
    if health := result.get("health"):
        lines.append(
            f"  /health, {health['probes']} times: median {health['median_s'] * 1e3:.1f} ms, "
            f"worst {health['worst_s'] * 1e3:.1f} ms"
        )
    for name, before in result.get("before", {}).items():
        lines.append(f"  {name:22}{before:>15,} before{result['after'][name]:>15,} after")
    return "\n".join(lines)
