"""Both ends of the channel to vLLM's host, around a scripted `vllm` that needs no installing."""

import time
from contextlib import closing
from pathlib import Path
from queue import Queue

import numpy as np
import pytest
from PIL import Image

from omni_core.api import InputError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.stages.text.engine import NotReplayableError, Sampling, TokenDelivery
from omni_core.stages.text.vllm_engine import VllmEngine

PATIENCE = 120
ECHO, REFUSE, PREEMPT, HANG, CRASH, MEASURE_MEDIA = range(6)
"""A prompt's first token tells the scripted vLLM what to do."""

SCRIPTED_VLLM = """
import asyncio, os, sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

ECHO, REFUSE, PREEMPT, HANG, CRASH, MEASURE_MEDIA = range(6)
__version__, __path__ = "0", []
SamplingParams = StructuredOutputsParams = TokensPrompt = dict
RequestOutputKind = SimpleNamespace(DELTA=1)
for name in ("exceptions", "sampling_params", "v1", "v1.engine", "v1.engine.async_llm"):
    sys.modules[f"vllm.{name}"] = sys.modules[__name__]

class VLLMClientError(Exception):
    pass

class Config:
    device_type, backend, max_num_seqs, max_num_batched_tokens = "cpu", None, 4, 8

    def __getattr__(self, name):
        return self if name.endswith("_config") else None

@dataclass
class AsyncEngineArgs:
    model: str
    generation_config: str

    def create_engine_config(self):
        return Config()

def output(token, finish_reason=None, preemptions=0):
    sample = Mock(token_ids=[token], finish_reason=finish_reason)
    return Mock(outputs=[sample], num_cached_tokens=3, metrics=Mock(num_preemptions=preemptions))

class AsyncLLM:
    errored, vllm_config = False, Config()

    @classmethod
    def from_vllm_config(cls, config):
        cls.renderer = llm = cls()
        return llm

    async def render_cmpl_async(self, prompts):
        return prompts

    def shutdown(self):
        Path(__file__).with_name("shut down").touch()

    async def generate(self, prompt, sampling, request_id, lora_request):
        action, token = prompt["prompt_token_ids"]
        if action == REFUSE:
            raise VLLMClientError("too long")
        if action == MEASURE_MEDIA:
            media = prompt["multi_modal_data"]
            token = media["image"][0].width + int(media["audio"][0].sum())
        try:
            yield output(token)
            if action == HANG:
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            Path(__file__).with_name("aborted").touch()
            raise
        if action == CRASH:
            await asyncio.sleep(0)  # As vLLM does between two steps.
            os._exit(1)
        yield output(sampling["seed"], "length", preemptions=action == PREEMPT)
"""


@pytest.fixture
def engine(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(SCRIPTED_VLLM)
    monkeypatch.syspath_prepend(tmp_path)
    config = StageConfig(values={"replayable": False})
    with closing(VllmEngine(config, Path("model"), open_platform("cpu"))) as running:
        yield running


def submit(engine, action, **options):
    """Returns a function that waits for the next delivery, and one that aborts the sequence."""
    deliveries = Queue()
    abort = engine.submit([action, 7], Sampling(seed=9, max_tokens=2), deliveries.put, **options)
    return lambda: deliveries.get(timeout=PATIENCE), abort


def test_tokens_errors_media_and_aborts_cross_the_channel(engine, tmp_path):
    assert engine.effective()["max_num_seqs"] == 4

    receive, _ = submit(engine, ECHO, cache_salt="")
    assert [receive(), receive()] == [TokenDelivery((7,)), TokenDelivery((9,), "length", 3)]

    receive, _ = submit(engine, REFUSE)
    error = receive()
    assert isinstance(error, InputError)
    assert "too long" in str(error)

    receive, _ = submit(engine, PREEMPT)
    assert receive() == TokenDelivery((7,))
    assert isinstance(receive(), NotReplayableError)

    media = {"image": [Image.new("RGB", (5, 2))], "audio": [np.ones(100_000, np.float32)]}
    receive, _ = submit(engine, MEASURE_MEDIA, media=media)
    assert receive() == TokenDelivery((100_005,))

    receive, abort = submit(engine, HANG)
    receive()
    abort()
    deadline = time.monotonic() + PATIENCE
    while not (tmp_path / "aborted").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)

    engine.close()
    assert (tmp_path / "shut down").exists()


def test_a_crash_fails_running_and_later_sequences(engine):
    receive, _ = submit(engine, CRASH)
    assert receive() == TokenDelivery((7,))
    assert type(receive()) is RuntimeError
    assert not engine.alive
    receive, _ = submit(engine, ECHO)
    assert type(receive()) is RuntimeError
