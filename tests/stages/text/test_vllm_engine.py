"""The real vLLM engine, on a CPU. test_stage.py has what both engines must do."""

import os
import subprocess
import sys
import time
from contextlib import closing, suppress
from ipaddress import ip_address
from pathlib import Path
from queue import Queue

import psutil
import pytest
from huggingface_hub import snapshot_download

from omni_core.api import InputError, OmniError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.stages.text.engine import NotReplayableError, Sampling
from omni_core.stages.text.vllm_engine import VllmEngine

pytestmark = pytest.mark.vllm

BLOCK_BYTES = 16 * 30 * 2 * 3 * 64 * 4  # Tokens, layers, K and V, heads, head size, float32.
VALUES = {
    "dtype": "float32",
    "max_model_len": 80,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 24,
    "enforce_eager": True,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 7 * BLOCK_BYTES,  # vLLM keeps one back.
}
LONG = Sampling(seed=0, max_tokens=50)  # Four blocks, so two cannot both finish.
PROMPTS = [[504, 3575, 282, 4649, 314], [6403, 1980, 253, 655, 28]]
PATIENCE = 300


@pytest.fixture(scope="module")
def folder():
    files = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


def start(folder, **values):
    return closing(VllmEngine(StageConfig(values=VALUES | values), folder, open_platform("cpu")))


@pytest.fixture(scope="module")
def engine(folder):
    with start(folder, replayable=False) as running:
        yield running


def submit(engine, prompt, sampling):
    queue = Queue()
    queue.abort = engine.submit(prompt, sampling, queue.put)
    return queue


def drain(queue):
    """The tokens, and the last delivery."""
    ids = []
    while not isinstance(last := queue.get(timeout=PATIENCE), BaseException):
        ids += last.ids
        if last.finish_reason:
            break
    return ids, last


def ask(engine, prompt, seed=0, max_tokens=8, **options):
    return drain(submit(engine, prompt, Sampling(seed=seed, max_tokens=max_tokens, **options)))


def family(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


def survivors(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


def test_the_running_engine_has_the_given_settings(engine):
    effective = engine.effective()
    assert effective.items() >= (VALUES | {"engine": "vllm", "replayable": False}).items()
    assert (effective["tensor_parallel_size"], effective["enable_chunked_prefill"]) == (1, True)


def test_only_the_given_tokens_stop_a_request(engine, folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    end = tokenizer.eos_token_id
    chat = [{"role": "system", "content": ""}, {"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    stopped, last = ask(engine, prompt, max_tokens=40, stop_token_ids=frozenset({end}))
    assert (stopped[-1], last.finish_reason) == (end, "stop")
    n = len(stopped) + 2
    ids, last = ask(engine, prompt, max_tokens=n, min_tokens=n)
    assert (ids[:-2], last.finish_reason) == (stopped, "length")
    ids, _ = ask(engine, prompt, max_tokens=n, min_tokens=n, stop_token_ids=frozenset({end}))
    assert end not in ids


def test_cached_tokens_are_counted(engine):
    prompt = list(range(1000, 1040))
    assert [ask(engine, prompt, max_tokens=2)[1].cached for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("seed", [-1, 2**64 - 2])
def test_a_seed_that_vllm_would_misread_still_repeats(engine, seed):
    first, again, other = (
        ask(engine, PROMPTS[0], seed=s, temperature=1.5)[0] for s in (seed, seed, 1)
    )
    assert first == again != other


def test_a_request_that_vllm_refuses_fails_alone(engine):
    good = submit(engine, PROMPTS[0], Sampling(seed=0, max_tokens=8))
    assert isinstance(ask(engine, [10**6])[1], InputError)
    assert "temperature" in str(ask(engine, PROMPTS[1], temperature=3)[1])
    assert len(drain(good)[0]) == 8


def test_extreme_values_do_not_stop_the_core(engine):
    extremes = {"top_k": 2**31, "temperature": 1e-4, "repetition_penalty": 100, "top_p": 1e-30}
    assert len(ask(engine, PROMPTS[0], max_tokens=2, **extremes)[0]) == 2


def test_it_listens_only_on_loopback(engine):
    sockets = [socket for process in family() for socket in process.net_connections()]
    assert {ip_address(socket.laddr.ip).is_loopback for socket in sockets} <= {True}


def test_a_short_request_starts_beside_more_samples_than_there_are_places(engine):
    events = Queue()
    sampling = Sampling(seed=0, max_tokens=24)  # Two blocks each, so the cache holds three.
    prompts = {**dict.fromkeys(range(4), PROMPTS[0]), "short": PROMPTS[1]}
    aborts = [
        engine.submit(prompt, sampling, lambda item, name=name: events.put((name, item)))
        for name, prompt in prompts.items()
    ]
    try:
        while (event := events.get(timeout=PATIENCE))[0] != "short":
            assert not event[1].finish_reason
    finally:
        for abort in aborts:
            abort()


def test_an_aborted_request_frees_its_blocks(engine):
    first = submit(engine, PROMPTS[0], LONG)
    first.get(timeout=PATIENCE)
    first.abort()
    first.abort()
    assert len(drain(submit(engine, PROMPTS[1], LONG))[0]) == LONG.max_tokens


def test_a_preempted_request_fails_alone_or_is_replayed(engine, folder):
    def together(engine):
        return [drain(queue) for queue in [submit(engine, prompt, LONG) for prompt in PROMPTS]]

    alone = [drain(submit(engine, prompt, LONG))[0] for prompt in PROMPTS]
    (kept, _), (cut, error) = together(engine)
    assert isinstance(error, NotReplayableError)
    assert kept == alone[0]
    assert cut == alone[1][: len(cut)]
    assert len(PROMPTS[1]) + len(cut) <= 3 * 16 + 1  # Nothing after its three blocks were full.

    before = family()
    with start(folder) as replaying:
        processes = family() - before
        assert [ids for ids, _ in together(replaying)] == alone
    assert len(processes) > 1
    assert not survivors(processes)
    assert not replaying.alive


@pytest.mark.parametrize("victim", ["host", "core"])
def test_a_dead_engine_fails_every_request_with_another_kind_of_error(folder, victim):
    before = family()
    with start(folder) as engine:
        processes = family() - before
        running = submit(engine, PROMPTS[0], LONG)
        running.get(timeout=PATIENCE)
        assert engine.alive
        (host,) = (process for process in processes if process.ppid() == os.getpid())
        core = max(host.children(), key=lambda process: process.memory_info().rss)
        (host if victim == "host" else core).kill()
        for _, error in drain(running), ask(engine, PROMPTS[1]):
            assert isinstance(error, Exception)
            assert not isinstance(error, OmniError)
        assert not engine.alive
        assert not survivors(processes)


def test_a_failed_start_names_its_cause_and_leaves_nothing(folder):
    before = family()
    with pytest.raises(InputError, match="no argument 'async_schedulin'"):
        start(folder, engine_args={"async_schedulin": True})
    assert family() == before


SCRIPT = """
import os, pathlib, queue, sys
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.vllm_engine import VllmEngine

print("once", flush=True)
engine = VllmEngine(StageConfig(values={values}), pathlib.Path(sys.argv[1]), open_platform("cpu"))
engine.submit([504], Sampling(seed=0, max_tokens=70), (tokens := queue.Queue()).put)
print(len(tokens.get().ids) > 0, flush=True)
input()
"""


def test_a_script_needs_no_guard_and_its_death_ends_vllm(folder, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(values=VALUES))
    environment = os.environ | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script, folder], env=environment, **pipes) as user:
        try:
            assert [user.stdout.readline(), user.stdout.readline()] == ["once\n", "True\n"]
            processes = family(user.pid)
        finally:
            user.kill()
    assert len(processes) > 1
    deadline = time.monotonic() + PATIENCE
    while survivors(processes) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not survivors(processes)
