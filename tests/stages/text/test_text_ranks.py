"""The embedded engine's tensor parallelism, on two real gloo ranks."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest import mock

import psutil
import pytest
import torch

from omni_core import Omni, explain
from omni_core.api import OmniError, Text
from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.integrations.explain import kernel_calls
from omni_core.mesh.outcomes import OutOfStepError
from omni_core.mesh.world import Mesh
from omni_core.stages.text import ranks as text_ranks
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.sampler import Sampler
from omni_core.stages.text.scheduler import Sequence
from omni_core.weights.quantized.layers import QuantizedLinear
from support.quantized_files import seeded_language_model, write_language_model
from support.runtime import eventually, is_gone, replicas
from support.text import SMOL, answer, save_language_model, text_stage

GREEDY = Sampling(seed=0, max_tokens=10)
RANDOM = replace(GREEDY, temperature=0.9, top_p=0.95)
PROMPTS = [list(range(3, 8)), list(range(10, 50)), list(range(60, 77))]
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "tie_word_embeddings": True}
UNEVEN |= {"hidden_size": 96}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}


def generate(engine, sampling, prompts=PROMPTS):
    """Starts the prompts in one step, and returns each one's deliveries."""
    deliveries = [[] for _ in prompts]
    sequences = [
        Sequence(list(prompt), len(prompt), Sampler(replace(sampling, seed=seed)), sent.append)
        for seed, (prompt, sent) in enumerate(zip(prompts, deliveries, strict=True))
    ]
    engine.scheduler.waiting.extend(sequences)
    engine._wake.set()
    eventually(lambda: all(each.ended for each in sequences) and not engine.scheduler.running)
    return deliveries


def storage_bytes(tensors):
    """What the tensors keep in memory. Those that are still mapped from a file count alone."""
    sizes = {}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.resizable():
            sizes[storage.data_ptr()] = storage.nbytes()
        else:
            sizes[tensor.data_ptr()] = tensor.nbytes
    return sum(sizes.values())


def open_rank(ranks, model, values):
    with mock.patch("omni_core.stages.text.engines.join", return_value=ranks):
        return text_stage(model, **{"kv_cache_memory_bytes": "1MiB"} | values)


def serve(ranks, model, values):
    """Returns what one rank did and holds, after greedy requests and then seeded ones."""
    with closing(open_rank(ranks, model, values)) as stage:
        engine, answers = stage.engine, None
        if ranks.control.rank == 0:
            answers = [generate(engine, sampling) for sampling in (GREEDY, RANDOM)]
    engine._thread.join()
    assert engine.cause_of_death is None
    model = engine.decoder.model
    return {
        "answers": answers,
        "weight_bytes": storage_bytes(model.parameters()),
        "key_heads": [layer.key_heads for layer in engine.decoder.layers],
        "blocks": engine.decoder.spare_block,
        "formats": {m.format_name for m in model.modules() if isinstance(m, QuantizedLinear)},
        "kernels": kernel_calls(model),
        "preemptions": engine.scheduler.preemptions,
        "effective": stage.effective(),
        "explain": stage.explain(),
    }


def on_one_and_two(world, model, **values):
    return serve(Mesh(), model, values), *world.run(serve, model, values, tensor=2)


@pytest.mark.parametrize(
    ("model_type", "changes", "key_heads"),
    [
        ("llama", UNEVEN | {"attention_bias": True, "mlp_bias": True}, [[2, 1], [1, 2]]),
        ("qwen3", {"num_attention_heads": 3, "num_key_value_heads": 1}, [[1, 1], [1, 1]]),
    ],
)
def test_fused_ranks_replay_their_shares_and_give_one_ranks_tokens(
    two_ranks, tmp_path, model_type, changes, key_heads
):
    model = save_language_model(tmp_path, model_type, **changes)
    alone, first, second = on_one_and_two(two_ranks, model, max_num_batched_tokens=24)
    assert first["answers"] == alone["answers"]
    greedy, random = first["answers"]
    assert [each.ids for each in greedy[1]] != [each.ids for each in random[1]]
    assert random[1][-1].cached == 32
    assert [first["key_heads"], second["key_heads"]] == key_heads
    for rank in (first, second):
        assert 0.45 < rank["weight_bytes"] / alone["weight_bytes"] < 0.58
        assert rank["kernels"]["replayed"] == alone["kernels"]["replayed"] > 10
        assert rank["kernels"]["cpu.paged_attention"] == alone["kernels"]["cpu.paged_attention"]
        assert rank["effective"]["tensor_parallel_size"] == 2
        assert not rank["effective"]["enforce_eager"]
    assert "rank 1 of 2 holds" in second["explain"][1]


@pytest.mark.parametrize(
    ("model_type", "changes"), [("gemma2", {"sliding_window": 9}), ("qwen3_moe", EXPERTS)]
)
def test_the_stock_forward_runs_on_shares_and_says_that_it_is_eager(
    two_ranks, tmp_path, model_type, changes
):
    alone, first, second = on_one_and_two(
        two_ranks, save_language_model(tmp_path, model_type, **changes)
    )
    assert first["answers"] == alone["answers"]
    assert max(first["weight_bytes"], second["weight_bytes"]) < 0.55 * alone["weight_bytes"]
    assert first["effective"]["enforce_eager"]
    assert first["explain"][2].startswith("graph capture: off")


def test_ranks_agree_on_their_blocks_and_follow_preemptions(two_ranks, tmp_path):
    model = save_language_model(tmp_path, **UNEVEN | {"num_hidden_layers": 3})
    block_bytes = 5 * 2 * 32 * 4 * 16  # The ranks have five KV heads in all, and four.
    first, second = two_ranks.run(
        serve, model, {"kv_cache_memory_bytes": 4 * block_bytes, "enforce_eager": True}, tensor=2
    )
    alone = serve(Mesh(), model, {})
    assert first["blocks"] == second["blocks"] == 4
    assert first["preemptions"] > 0
    for found, expected in zip(first["answers"], alone["answers"], strict=True):
        assert [[each.ids for each in sent] for sent in found] == [
            [each.ids for each in sent] for sent in expected
        ]


def first_logits(ranks, model, values):
    with closing(open_rank(ranks, model, values)) as stage:
        engine, logits = stage.engine, None
        if ranks.control.rank == 0:
            logits = engine._lockstep.run([SequenceChunk(PROMPTS[0], 0, [0], True)], None).clone()
    engine._thread.join()
    layers = [m for m in engine.decoder.model.modules() if isinstance(m, QuantizedLinear)]
    formats = {layer.format_name for layer in layers}
    return logits, formats, storage_bytes(engine.decoder.model.parameters())


@pytest.mark.parametrize("method", ["gguf", "int8", "fp8", "int4"])
def test_quantized_weights_are_divided_as_they_are(two_ranks, tmp_path, method):
    if method == "gguf":
        tied = seeded_language_model(tie_word_embeddings=True)
        model, values = write_language_model(tmp_path / "model.gguf", tied), {}
    else:
        model, values = (
            save_language_model(tmp_path, intermediate_size=128),
            {"quantization": method},
        )
    expected, formats, whole_bytes = first_logits(Mesh(), model, values)
    first, second = two_ranks.run(first_logits, model, values, tensor=2)
    # A kernel may round its inputs with one scale for each row, and a rank's rows are shorter.
    assert (first[0] - expected).norm() < 0.03 * expected.norm()
    assert first[1] == second[1] == formats != set()
    assert max(first[2], second[2]) < 0.57 * whole_bytes


def count_calls(ranks, model):
    with closing(open_rank(ranks, model, {})) as stage:
        engine, counts = stage.engine, []
        if ranks.control.rank == 0:
            step = engine._step

            def counting_step(batch):
                control, tensor = ranks.control.calls, ranks.tensor.calls
                step(batch)
                counts.append((ranks.control.calls - control, ranks.tensor.calls - tensor))

            engine._step = counting_step
            generate(engine, GREEDY)
    engine._thread.join()
    return counts


def test_a_step_is_one_message_and_two_sums_a_layer_even_as_it_is_captured(two_ranks, tmp_path):
    counts, _ = two_ranks.run(count_calls, save_language_model(tmp_path), tensor=2)
    embedding, layers, logits = 1, 2, 1
    assert counts == [(1, embedding + 2 * layers + logits)] * GREEDY.max_tokens


def load_in_turns(ranks, model):
    """Returns who had loaded by the time that this rank began."""
    with (
        mock.patch.object(text_ranks, "free_on_host", return_value=2**40 * ranks.control.rank),
        text_ranks.turn_to_load(ranks, model),
    ):
        earlier = [path.name for path in model.glob("loaded-*")]
        torch.ones(1000, 1000) @ torch.ones(1000, 1000)
        (model / f"loaded-{ranks.control.rank}").touch()
    return earlier


def test_ranks_load_in_turns_if_any_finds_the_host_short_of_memory(two_ranks, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    assert two_ranks.run(load_in_turns, tmp_path, tensor=2) == [[], ["loaded-0"]]


def fail_a_step(ranks, model):
    with closing(open_rank(ranks, model, {})) as stage:
        stage.engine.decoder._layers = mock.Mock(side_effect=MemoryError("no room"))
        ranks.tensor.all_gather_values(None)
        errors = []
        if ranks.control.rank == 0:
            errors = [generate(stage.engine, GREEDY, PROMPTS[:1])[0][0] for _ in range(2)]
        return eventually(stage.failure), [type(error) for error in errors]


def test_a_step_that_fails_ends_its_requests_and_the_replica(two_ranks, tmp_path):
    first, second = two_ranks.run(fail_a_step, save_language_model(tmp_path), tensor=2)
    assert first[1] == [OutOfStepError] * 2
    assert all("fell out of step" in cause and "no room" in cause for cause, _ in (first, second))


def test_smollm2_on_two_ranks_cancels_sleeps_idles_and_outlives_a_dead_rank():
    def ask(omni, seed, temperature):
        options = {"seed": seed, "temperature": temperature, "max_tokens": 12}
        return omni.generate(f"Name {seed + 2} colours.", **options)[0].text

    asked = [0, 1, 2], [0.0, 0.8, 0.8]
    with Omni(SMOL, dtype="float32") as alone:
        expected = [ask(alone, *options) for options in zip(*asked, strict=True)]
    before = set(psutil.Process().children())
    with Omni(SMOL, dtype="float32", tensor_parallel_size=2) as omni:
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(ask, [omni] * 3, *asked)) == expected
        assert omni.status()["stages"][0]["effective"]["tensor_parallel_size"] == 2
        explained = str(explain(omni))
        for rank in range(2):  # All of it has 256.6 MiB.
            assert f"rank {rank} of 2 holds 128" in explained

        stream = omni.stream("Count to a thousand.", max_tokens=2000, ignore_eos=True)
        next(stream)
        leader = replicas(omni)[0]["pid"]
        stream.close()
        assert omni.sleep(level=1)[0].metadata["level"] == 1  # Its last step may be running.
        omni.wake_up()
        assert ask(omni, 0, 0.0) == expected[0]
        assert (replicas(omni)[0]["pid"], replicas(omni)[0]["restarts"]) == (leader, 0)

        workers = set(psutil.Process().children()) - before
        (follower,) = (w for w in workers if w.pid != leader and os.getsid(w.pid) == w.pid)
        eventually(lambda: all(is_asleep(thread.id) for thread in follower.threads()))

        stream = omni.stream("Count to a thousand.", max_tokens=2000, ignore_eos=True)
        next(chunk for chunk in stream if isinstance(chunk, Text))
        follower.send_signal(signal.SIGKILL)
        with pytest.raises(OmniError, match="rank"):
            list(stream)
        eventually(lambda: is_gone(leader) and replicas(omni)[0]["restarts"] == 1)
        assert ask(omni, 1, 0.8) == expected[1]


def is_asleep(thread_id):
    return psutil.Process(thread_id).status() == psutil.STATUS_SLEEPING


def answer_in_json(ranks, model):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"minItems": 2}}}
    options = {"response_format": form, "raw_prompt": True, "temperature": 1.0}
    with closing(open_rank(ranks, model, {})) as stage:
        text = answer(stage, "a", **options)[1] if ranks.control.rank == 0 else None
    stage.engine._thread.join()
    return text


def test_ranks_follow_a_grammar_in_a_gguf_files_tokens(two_ranks, tmp_path):
    model = save_language_model(tmp_path)
    alone = answer_in_json(Mesh(), model)
    assert len(json.loads(alone)) == 2
    assert two_ranks.run(answer_in_json, model, tensor=2)[0] == alone
