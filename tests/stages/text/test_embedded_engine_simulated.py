"""The embedded engine on the simulated device: its tokens, and what a decode step asks of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import transformers

from omni_core.api import CacheLayout
from omni_core.integrations.explain import kernel_calls
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.sampler import Sampler
from omni_core.stages.text.scheduler import Sequence
from omni_core.testing.simulated import backend
from support.runtime import eventually
from support.text import SMOL, save_model, text_stage, tokenizer

pytestmark = pytest.mark.simulated

MODELS = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 1.0},
    "llama": {"max_position_embeddings": 2048, "intermediate_size": 96},
}
GREEDY = Sampling(seed=0, max_tokens=8)
RANDOM = replace(GREEDY, temperature=0.8, top_p=0.9, repetition_penalty=1.2, min_tokens=8)
RANDOM = replace(RANDOM, stop_token_ids=frozenset({2}))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return save_model(folder, name, torch.float32, vocab_size=512, **MODELS[name])

    return save


@pytest.fixture
def open_stage(simulated):
    stages = []

    def open_stage(model, **values):
        values = {"kv_cache_memory_bytes": "32MiB", **values}
        stages.append(text_stage(model, simulated.selector.backend.name, **values))
        return stages[-1]

    yield open_stage
    for stage in stages:
        stage.close()


@pytest.fixture
def change_paged_kernel(monkeypatch):
    """Gives the simulated backend's paged attention other limits, or wraps its function."""

    def change(wrap=lambda function: function, **limits):
        def changed(kernel):
            if kernel.operator != "paged_attention":
                return kernel
            limited = replace(kernel.limits, **limits)
            return replace(kernel, limits=limited, load=lambda: wrap(kernel.load()))

        kernels = [changed(kernel) for kernel in backend.simulated_kernels()]
        monkeypatch.setattr(backend, "simulated_kernels", lambda: kernels)

    return change


def prompts(count):
    return [list(range(10 + index, 15 + 8 * index)) for index in range(count)]


def generate(stage, prompts, sampling, first_seed=0):
    """Starts the prompts in one step, and returns their answers."""
    engine, deliveries = stage.engine, [[] for _ in prompts]
    new_sampler = partial(Sampler, grammars=stage._grammars)
    sequences = [
        Sequence(list(prompt), len(prompt), new_sampler(replace(sampling, seed=seed)), sent.append)
        for seed, (prompt, sent) in enumerate(zip(prompts, deliveries, strict=True), first_seed)
    ]
    engine.scheduler.waiting.extend(sequences)
    engine._wake.set()
    eventually(lambda: not engine.scheduler.waiting and not engine.scheduler.running)
    for delivery in (sent[-1] for sent in deliveries):
        if isinstance(delivery, BaseException):
            raise delivery
    return [[delivery.ids[0] for delivery in sent] for sent in deliveries]


def stock(folder, prompts, length=8):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    options = {"max_new_tokens": length, "eos_token_id": None, "pad_token_id": 2}
    return [
        model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts
    ]


def last_decode_step(simulated, stage, requests, sampling):
    """Returns the counts of a step in which so many requests decode."""
    step, counted = stage.engine._step, []

    def counting_step(batch):
        with simulated.counting() as counts:
            step(batch)
        counted.append((len(batch), counts))

    stage.engine._step = counting_step
    generate(stage, prompts(requests), replace(sampling, max_tokens=4))
    del stage.engine._step
    rows, counts = counted[-1]
    assert rows == requests
    return counts


@pytest.mark.parametrize("name", ["qwen2", "gemma2"])
@pytest.mark.parametrize("has_kernels", [True, False])
def test_padded_graphs_give_transformers_tokens(simulated, saved, open_stage, name, has_kernels):
    with nullcontext() if has_kernels else simulated.reference_only():
        stage = open_stage(saved(name), max_num_batched_tokens=16)
    assert generate(stage, prompts(3), GREEDY) == stock(saved(name), prompts(3))
    calls = kernel_calls(stage.components["model"])
    assert calls["replayed"] >= 3
    assert ("simulated.paged_attention" in calls) == has_kernels


@pytest.mark.parametrize("enforce_eager", [False, True])
@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_decode_step_waits_once_and_a_batch_adds_no_launches(
    simulated, saved, open_stage, has_kernels, enforce_eager
):
    with nullcontext() if has_kernels else simulated.reference_only():
        stage = open_stage(saved("llama"), enforce_eager=enforce_eager)
    for sampling in (GREEDY, RANDOM):
        one, four, many = (last_decode_step(simulated, stage, n, sampling) for n in (1, 4, 13))
        for counts in (one, four, many):
            assert counts.waits.total() == 1, counts.waits
            assert counts.launches["graph"] == (not enforce_eager)
        assert four.launches.total() <= 1.2 * one.launches.total()
        assert four.replayed.total() <= 1.2 * one.replayed.total()
        assert many.downloaded_bytes == 13 * torch.int64.itemsize


def test_a_grammar_a_bias_and_logprobs_add_no_wait(simulated, saved, open_stage):
    stage = open_stage(saved("llama"))
    held = replace(GREEDY, grammar="start: /[a-c]+/", logit_bias={7: 5.0}, logprobs=2)
    held = replace(held, stop_token_ids=frozenset({2}))
    for tokens in generate(stage, prompts(3), held):
        assert set(tokenizer().decode(tokens, skip_special_tokens=True)) <= set("abc")
    held = replace(held, grammar="start: /[a-c]{99}/")
    one, four = (last_decode_step(simulated, stage, count, held) for count in (1, 4))
    assert one.waits.total() == four.waits.total() == 1
    assert four.launches.total() <= 1.2 * one.launches.total()


def test_smollm2_answers_with_one_wait_for_each_token(simulated, open_stage):
    stage = open_stage(SMOL)
    question = [tokenizer().encode("The capital of France is")]
    (answer,) = generate(stage, question, replace(GREEDY, max_tokens=3))
    assert tokenizer().decode(answer).startswith(" Paris")
    one, four = (last_decode_step(simulated, stage, count, RANDOM) for count in (1, 4))
    assert one.waits.total() == four.waits.total() == 1
    assert four.launches.total() <= 1.2 * one.launches.total()
    assert four.replayed["simulated.paged_attention"] == 30


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(saved, open_stage):
    stage = open_stage(saved("llama"))
    together = generate(stage, prompts(3), RANDOM)
    for seed, prompt in enumerate(prompts(3)):
        assert generate(stage, [prompt], RANDOM, seed) == [together[seed]]
    assert generate(stage, prompts(3), RANDOM, first_seed=7) != together


def test_each_width_of_the_block_table_is_captured_once(simulated, saved, open_stage):
    stage, long = open_stage(saved("llama")), [list(range(3, 255))]
    for captures in (2, 0):  # The sequence outgrows the first graph, at 256 tokens.
        with simulated.counting() as counts:
            assert generate(stage, long, GREEDY) == stock(saved("llama"), long)
        assert sum(n for cause, n in counts.waits.items() if "capture" in cause) == captures
    assert kernel_calls(stage.components["model"])["replayed"] == 5 + 7


@pytest.mark.parametrize(("status", "attempts"), [("ALLOC_FAILED", 2), ("NOT_SUPPORTED", 1)])
def test_capture_is_tried_at_the_next_width_only_after_a_lack_of_memory(
    simulated, saved, open_stage, monkeypatch, caplog, status, attempts
):
    def fail(*args, **options):
        raise RuntimeError(f"CUBLAS_STATUS_{status}")

    monkeypatch.setattr(torch.sim, "graph", fail)
    stage, long = open_stage(saved("llama")), [list(range(3, 255))]
    assert generate(stage, long, GREEDY) == stock(saved("llama"), long)
    assert caplog.text.count("Graph capture failed") == attempts


def test_the_cache_has_the_kernels_layout(change_paged_kernel, saved, open_stage):
    change_paged_kernel(cache_layout=CacheLayout(block_tokens=64, tokens_first=True))
    stage, long = open_stage(saved("llama")), [list(range(3, 128))]
    for _ in range(2):  # The second time, the first block comes from the prefix cache.
        assert generate(stage, long, GREEDY) == stock(saved("llama"), long)
    assert stage.engine.decoder.caches[0][0].shape[1:] == (64, 2, 16)
    assert "simulated.paged_attention" in kernel_calls(stage.components["model"])


def test_sizes_come_from_the_platform(saved, open_stage):
    effective = open_stage(saved("llama"), kv_cache_memory_bytes=None).engine.effective()
    assert (effective["max_num_seqs"], effective["max_num_batched_tokens"]) == (64, 2048)


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_kernel_that_reads_lengths_on_the_host_is_never_replayed(
    change_paged_kernel, saved, open_stage, caplog, is_declared
):
    def reading_host_lengths(function):
        def attend(call):
            lengths = call.batch.lengths.clamp(max=max(call.batch.host_lengths))
            return function(replace(call, batch=replace(call.batch, lengths=lengths)))

        return attend

    change_paged_kernel(reading_host_lengths, capturable=not is_declared)
    stage = open_stage(saved("llama"))
    assert generate(stage, prompts(2), GREEDY) == stock(saved("llama"), prompts(2))
    assert "replayed" not in kernel_calls(stage.components["model"])
    assert ("its replay differed" in caplog.text) == (not is_declared)


def test_two_engines_never_capture_at_once(simulated, saved, open_stage, monkeypatch):
    stages = [open_stage(saved("llama")) for _ in range(2)]
    begin_capture, both_inside, overlaps = torch.sim.graph, threading.Barrier(2), []

    def meet_the_other(*args, **options):
        with suppress(threading.BrokenBarrierError):
            overlaps.append(both_inside.wait(timeout=0.5))
        return begin_capture(*args, **options)

    monkeypatch.setattr(torch.sim, "graph", meet_the_other)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda stage: generate(stage, prompts(1), GREEDY), stages)
    assert first == second
    assert both_inside.broken
    assert not overlaps


@pytest.mark.parametrize("method", ["int8", "fp8", "int4"])
def test_a_quantized_model_is_replayed_with_one_wait(simulated, saved, open_stage, method):
    stage = open_stage(saved("llama"), quantization=method)
    counts = last_decode_step(simulated, stage, 3, GREEDY)
    assert (counts.launches["graph"], counts.waits.total()) == (1, 1)
    eager = open_stage(saved("llama"), quantization=method, enforce_eager=True)
    assert generate(stage, prompts(2), GREEDY) == generate(eager, prompts(2), GREEDY)


def test_a_kernel_that_is_wrong_only_on_long_contexts_is_retired(
    simulated, change_paged_kernel, saved, open_stage
):
    def forgetting_past_256(function):
        def attend(call):
            output = function(call)
            return 0 * output if call.batch.is_decode and call.blocks.shape[1] > 16 else output

        return attend

    change_paged_kernel(forgetting_past_256)
    stage, long = open_stage(saved("llama")), [list(range(3, 255))]
    assert generate(stage, long, GREEDY) == stock(saved("llama"), long)
    assert list(simulated.selector.retired()) == ["simulated.paged_attention"]
    later = last_decode_step(simulated, stage, 1, GREEDY)
    assert later.launches["graph"] == 1
    assert "simulated.paged_attention" not in later.replayed
