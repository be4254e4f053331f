"""Weights on several ranks: gathered shares, rank-local transfer, and quantized layers."""

import numpy as np
import pytest
import torch

from omni_core import Omni, explain
from omni_core.api import Cores, InputError, Request
from omni_core.cli import main
from omni_core.integrations.routing import components
from omni_core.stages.diffusion.batching import Batch, BatchMember
from omni_core.stages.diffusion.lockstep import Lockstep
from omni_core.stages.diffusion.step_down import serve_stepping_down
from omni_core.weights.memory.pages import is_mapped
from omni_core.weights.offload import gathered as gathered_module
from omni_core.weights.offload import host
from omni_core.weights.offload.gathered import GatheredGroup
from omni_core.weights.offload.strategies import strategy_of
from omni_core.weights.offload.weight import is_elsewhere, weight_of
from support import error
from support.device import device
from support.loaded import CLIP, ask, load
from support.loras import save_lora
from support.quantized import quantized_layers

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore")]

SMALL = CLIP | {"width": 32, "max_sequence_length": 8}
SHARES = {"weight_transfer": "allgather"}
BOTH = {"mode": "layer", "layer_options": {"dit": SHARES, "text_encoder": SHARES}}
RESIDENT = {"mode": "layer", "layer_options": {"dit": {"resident_layers": 1}}}


def gathered(model):
    """Each component's groups of that kind."""
    parts = components(model.pipeline).items()
    groups = {name: strategy_of(part).groups[part] for name, part in parts}
    return {
        name: blocks
        for name, blocks in groups.items()
        if blocks and isinstance(blocks[0], GatheredGroup)
    }


def _adapted(ranks, folder, loras, platform, given):
    with device() as gpu:
        alone, model = load(folder, platform=platform), load(folder, ranks, platform, **given)
        expected = [ask(alone, SMALL, lora) for lora in (*loras, None)]
        assert len({frames.tobytes() for frames in expected}) == 3
        for lora, frames in zip((*loras, None), expected, strict=True):
            assert np.array_equal(ask(model, SMALL, lora), frames)
        report = explain(model.pipeline)
    groups = [group for blocks in gathered(model).values() for group in blocks]
    pieces = [piece for group in groups for _, piece in group.pieces]
    weights = [weight for group in groups for weight in group.weights]
    assert all(is_mapped(weight.base) for weight in weights)
    assert ranks.weights.calls >= sum(group.loads for group in groups)
    assert (ranks.weights.calls > 0) == bool(groups)
    return {
        "gathered": sorted(gathered(model)),
        "share": sum(piece.nbytes for piece in pieces),
        "whole": sum(weight.parameter.nbytes for weight in weights),
        "pinned": {gpu.is_pinned(piece) for piece in pieces},
        "streamed": gpu.prefetched > 0,
        "report": report,
    }


@pytest.fixture(scope="module")
def loras(checkpoint, tmp_path_factory):
    folder, parts = tmp_path_factory.mktemp("loras"), components(load(checkpoint("wan22")).pipeline)
    paths = [str(folder / f"{seed}.safetensors") for seed in (1, 2)]
    for seed, path in enumerate(paths):
        save_lora(path, {name: parts[name] for name in ("transformer", "transformer_2")}, seed)
    return paths


@pytest.mark.parametrize(
    ("platform", "dtype", "given", "encoder", "pinned"),
    [
        ("cpu", torch.float32, {"offload": BOTH}, ["text_encoder"], False),
        ("cpu", torch.bfloat16, {"enable_distributed_layerwise_offload": True}, [], False),
        ("device", torch.bfloat16, {"offload": BOTH}, ["text_encoder"], True),
        (
            "device",
            torch.float32,
            {"offload": BOTH | {"pin_memory": False}},
            ["text_encoder"],
            False,
        ),
    ],
    ids=["cpu", "legacy flag", "pinned", "not pinned"],
)
def test_each_rank_keeps_half_and_loras_equal_resident(
    two_ranks, checkpoint, loras, platform, dtype, given, encoder, pinned
):
    results = two_ranks.run(_adapted, checkpoint("wan22", dtype), loras, platform, given, vae=2)
    assert sum(result["share"] for result in results) == results[0]["whole"]
    for result in results:
        assert result["gathered"] == [*encoder, "transformer", "transformer_2"]
        assert result["share"] == pytest.approx(
            result["whole"] / 2, rel=0.2
        )  # Tiny weights are padded.
        assert (result["pinned"], result["streamed"]) == ({pinned}, pinned)
        assert "transformer: layer offload of 3 blocks, gathered from 2 ranks" in result["report"]


@pytest.mark.parametrize("platform", ["cpu", "device"])
def test_rank_local_transfer_keeps_resident_layers(two_ranks, checkpoint, loras, platform):
    given = {"offload": RESIDENT}
    for result in two_ranks.run(_adapted, checkpoint("wan22"), loras, platform, given, vae=2):
        assert result["gathered"] == []
        assert "transformer: layer offload of 2 blocks" in result["report"]


def _prefetching(ranks, folder):
    model, seen = load(folder, ranks, enable_distributed_layerwise_offload=True), []
    blocks = model.pipeline.transformer.blocks

    def look(*_):
        loaded = [weight_of(block.scale_shift_table).group.loaded for block in blocks]
        seen.append((loaded.index(True), sum(loaded), ranks.weights.calls))

    for block in blocks:
        block.ffn.register_forward_pre_hook(look)
    ask(model, SMALL)
    return seen


def test_one_gather_a_block_starts_while_the_block_before_it_runs(two_ranks, checkpoint):
    expected = [(call % 3, 1, call + 2) for call in range(12)]
    assert two_ranks.run(_prefetching, checkpoint("wan21"), vae=2) == [expected] * 2


def _interrupted(ranks, folder, loras):
    def stop(*_, **__):
        raise KeyboardInterrupt

    model, expected = load(folder, ranks, offload=BOTH), ask(load(folder), SMALL)
    pipeline, counts = model.pipeline, []
    layers = pipeline.text_encoder.encoder.block[0].layer[0], pipeline.transformer.blocks[1].ffn
    for layer in (*layers, pipeline.transformer.proj_out):
        with layer.register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
            ask(model, SMALL, loras[0])
        counts.append(ranks.weights.calls)
        assert np.array_equal(ask(model, SMALL), expected)
    # One rank stops short of the VAE, and so still has the prefetch that the other has dropped.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline.vae, "decode" if ranks.weights.rank else "_decode", stop)
        with pytest.raises(KeyboardInterrupt):
            ask(model, SMALL)
    assert np.array_equal(ask(model, SMALL), expected)
    return [*counts, ranks.weights.calls]


def test_an_interrupted_request_leaves_the_next_one_right(two_ranks, checkpoint, loras):
    first, second = two_ranks.run(_interrupted, checkpoint("wan22"), loras, vae=2)
    assert first == second


def _cramped(ranks, folder):
    with device() as gpu, pytest.MonkeyPatch.context() as patch:
        if ranks.weights.rank:
            patch.setattr(host, "free_on_host", lambda: 0)
        model = load(folder, ranks, "device", offload=BOTH)
        is_equal = np.array_equal(ask(model, SMALL), ask(load(folder, platform="device"), SMALL))
    piece = gathered(model)["transformer"][0].pieces[0][1]
    return is_equal, gpu.is_pinned(piece), is_mapped(piece)


def test_a_rank_that_is_short_of_memory_keeps_its_share_in_a_file(two_ranks, checkpoint):
    results = two_ranks.run(_cramped, checkpoint("wan21"), vae=2)
    assert results == [(True, True, False), (True, False, True)]


def _staged(ranks, folder):
    with device() as gpu, pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathered_module, "host_buffers", _buffers_in_a_file)
        model = load(folder, ranks, "device", offload=BOTH)
        is_equal = np.array_equal(ask(model, SMALL), ask(load(folder, platform="device"), SMALL))
    group = gathered(model)["transformer"][0]
    return is_equal, group.pinned, group.ring is not None, gpu.prefetched > 0


def _buffers_in_a_file(sizes, platform, pin):
    return [(buffer, False) for buffer in host.file_buffers(sizes)]


def test_a_share_in_a_file_is_gathered_through_the_staging_ring(two_ranks, checkpoint):
    assert two_ranks.run(_staged, checkpoint("wan21"), vae=2) == [(True, False, True, True)] * 2


def _steps_down(ranks, folder):
    model = load(folder, ranks, "cpu", offload="auto", max_memory="4GiB")
    modes, chunks = [], []

    def attempt(batch):
        if batch.steps_down:
            batch.send(model.step_down())
        with model.serving(Request(seed=0, options=SMALL)):
            modes.append(model.plan.offload.mode)
            if ranks.control.rank == 1 and len(modes) == 1:
                raise torch.OutOfMemoryError("no room")

    lockstep = Lockstep(ranks, attempt, patience=60, recover=model.plan_anew)
    if ranks.control.rank == 0:
        batch = Batch([BatchMember(Request(seed=0), chunks.append, None, 1)], Cores())
        serve_stepping_down(lockstep.serve, batch, model)
    else:
        with pytest.raises(torch.OutOfMemoryError):
            lockstep.serve(None)
        lockstep.serve(None)
    return modes, model.plan.peak_bytes, [chunk.code for chunk in chunks]


def test_all_ranks_step_down_when_one_runs_out_of_memory(two_ranks, checkpoint):
    first, second = two_ranks.run(_steps_down, checkpoint("wan21"), vae=2)
    assert first[:2] == second[:2]
    (before, after), _, notices = first
    assert before == "none" != after
    assert notices == ["stepped_down"]


def _crowded(ranks, folder, offload):
    with device() as gpu, pytest.MonkeyPatch.context() as patch:
        # There is room at first, and then the machine's other ranks take it.
        patch.setattr(host, "free_on_host", lambda: 0 if gpu.pinned else 2**30)
        model = load(folder, ranks, "device", offload=offload)
        is_equal = np.array_equal(ask(model, SMALL), ask(load(folder, platform="device"), SMALL))
    return is_equal, len(gpu.pinned)


@pytest.mark.parametrize("offload", ["layer", BOTH], ids=["rank-local", "all-gather"])
def test_ranks_stop_pinning_when_together_they_fill_the_host(two_ranks, checkpoint, offload):
    assert two_ranks.run(_crowded, checkpoint("wan21"), offload, vae=2) == [(True, 1)] * 2


def test_one_rank_has_nothing_to_gather(checkpoint):
    model = load(folder := checkpoint("wan21"), offload=BOTH)
    assert np.array_equal(ask(model, SMALL), ask(load(folder), SMALL))
    assert gathered(model) == {}


@pytest.mark.parametrize(
    ("flags", "other"),
    [
        ("--cfg-parallel-size 2", "`cfg_parallel_size`"),
        ("--vae-patch-parallel-size 2 --cache-backend first_block_cache", "a step cache"),
    ],
)
def test_ranks_that_may_run_different_blocks_cannot_gather(checkpoint, capsys, flags, other):
    command = ["plan", str(checkpoint("wan21")), *flags.split()]
    assert main([*command, "--enable-distributed-layerwise-offload"]) == 2
    assert f"cannot be combined with {other}" in capsys.readouterr().err
    assert main([*command, "--offload", "layer"]) == 0


def test_with_ulysses_through_omni(checkpoint):
    def frames(omni, **more):
        return np.stack(list(omni.generate("a cat", seed=1, **SMALL | more)[0].video.frames))

    with Omni(folder := checkpoint("wan22")) as omni:
        expected = frames(omni).astype(int)
    with Omni(folder, ulysses_degree=2, offload=BOTH) as omni:
        assert abs(frames(omni) - expected).max() <= 1
        with pytest.raises(InputError):
            frames(omni, width=4096)  # Beyond its rotary table, so the first block fails.
        assert abs(frames(omni) - expected).max() <= 1


def _quantized_answers(ranks, folder, lora, given):
    model = load(folder, ranks, "reference", quantization="int8", **given)
    layers = quantized_layers(model.pipeline).values()
    held = sum(not is_elsewhere(layer.quantized_values) for layer in layers) / len(layers)
    return [torch.from_numpy(ask(model, SMALL, chosen)) for chosen in (lora, None)], held


@pytest.fixture(scope="module")
def quantized_alone(checkpoint, tmp_path_factory):
    folder = checkpoint("wan21", torch.bfloat16)
    lora = str(tmp_path_factory.mktemp("lora") / "lora.safetensors")
    save_lora(lora, {"transformer": components(load(folder).pipeline)["transformer"]})
    expected, _ = _quantized_answers(None, folder, lora, {})
    assert error(*expected) > 1e-3
    return folder, lora, expected


@pytest.mark.parametrize(
    ("degree", "given"),
    [
        ("ulysses", {}),
        ("cfg", {}),
        ("pipeline", {"offload": "layer"}),
        ("ulysses", {"offload": BOTH}),
    ],
    ids=["ulysses", "cfg", "pipeline", "gathered"],
)
def test_quantized_layers_and_their_loras_on_two_ranks_equal_one(
    two_ranks, quantized_alone, degree, given
):
    folder, lora, expected = quantized_alone
    results = two_ranks.run(_quantized_answers, folder, lora, given, **{degree: 2})
    for answers, _ in results:
        assert max(map(error, answers, expected)) < 1e-5
    assert sum(held for _, held in results) == pytest.approx(1 if degree == "pipeline" else 2)
