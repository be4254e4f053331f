"""What `offload: auto` does when the simulated device runs out of memory after all."""

import gc
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from omni_core import Omni
from omni_core.api import Cores, InputError, OmniError, Request
from omni_core.integrations.routing import components
from omni_core.stages.diffusion.batcher import Batcher
from omni_core.stages.diffusion.batching import BatchMember
from omni_core.stages.diffusion.model import LoadedModel
from omni_core.stages.diffusion.step_down import serve_stepping_down
from omni_core.weights.offload import resident
from support import pipelines
from support.loras import save_lora

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]

MIB = 2**20
SIZE = {"width": 32, "height": 32, "num_frames": 1}
REQUEST = SIZE | {
    "num_inference_steps": 2,
    "max_sequence_length": 8,
    "guidance_scale": 1,
    "seed": 3,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Nearly all of its weights are in eight blocks of 3 MiB."""
    torch.manual_seed(0)
    pipeline, folder = pipelines.wan21_pipeline(), tmp_path_factory.mktemp("wan")
    pipeline.transformer = pipelines.wan_transformer(ffn_dim=2**14, num_layers=8)
    pipeline.save_pretrained(folder / "model")
    save_lora(folder / "lora.safetensors", {"transformer": pipeline.transformer})
    return folder / "model"


def start(model, **settings):
    usual = {"offload": "auto", "dtype": "float32", "vae_tiling": False}
    return Omni(model, default_sampling_params=SIZE, **usual | settings)


def ask(omni, **options):
    (result,) = omni.generate("a cat", **REQUEST | options)
    return np.asarray(result.video.frames[0]), [notice.code for notice in result.notices]


def in_the_way(omni, simulated):
    """Makes the denoiser's last block ask for more than the device has, until it is removed."""

    def allocate(*_):
        calls.append(omni._stage.plan.offload.mode)
        torch.empty(simulated.capacity, device=simulated.device)

    calls = []
    return calls, omni._stage.pipeline.transformer.blocks[-1].register_forward_pre_hook(allocate)


@pytest.mark.parametrize("has_lora", [False, True])
def test_it_steps_down_once_says_so_and_gives_the_same_result(simulated, model, caplog, has_lora):
    options = {"lora": str(model.parent / "lora.safetensors")} if has_lora else {}
    before = simulated.used
    with start(model) as omni:
        expected, notices = ask(omni, **options)
        assert (omni._stage.plan.offload.mode, notices) == ("none", [])
        resident_bytes = simulated.used - before
        simulated.capacity = simulated.used + 4096  # Another program has taken the rest.
        frame, notices = ask(omni, **options)
        assert (omni._stage.plan.offload.mode, notices) == ("layer", ["stepped_down"])
        assert np.array_equal(frame, expected)
        assert caplog.text.count("stepped down") == 1
        held = simulated.used
        assert held - before < resident_bytes / 2

        frame, notices = ask(omni, **options)
        assert np.array_equal(frame, expected)
        assert (notices, simulated.used) == ([], held)
    gc.collect()
    assert simulated.used == before


def test_a_second_failure_names_the_remedy_and_leaves_the_stage_whole(simulated, model):
    before = simulated.used
    with start(model) as omni:
        expected, _ = ask(omni)
        calls, hook = in_the_way(omni, simulated)
        with pytest.raises(InputError, match=r"out of memory again.*smaller size") as caught:
            ask(omni)
        assert isinstance(caught.value, torch.OutOfMemoryError)
        assert calls == ["none", "layer"]
        held = simulated.used
        with pytest.raises(OmniError, match="under the thriftiest plan"):
            ask(omni)
        assert calls == ["none", "layer", "layer"]
        assert simulated.used <= held
        hook.remove()
        frame, notices = ask(omni)
        assert np.array_equal(frame, expected)
        assert not notices
        calls, _ = in_the_way(omni, simulated)
        with pytest.raises(OmniError) as caught:
            ask(omni)
    del hook, _
    gc.collect()
    assert simulated.used - before < 1024, "a kept error keeps the model"


def test_the_requests_of_a_batch_that_fails_twice_do_not_step_down_again():
    def serve(batch):
        attempts.append((len(batch.members), batch.steps_down))
        raise torch.OutOfMemoryError("no room")

    attempts = []
    model = SimpleNamespace(is_automatic=True, can_step_down=True)
    members = [BatchMember(Request(seed=seed), print, "alike", 2) for seed in range(2)]
    Batcher(partial(serve_stepping_down, serve, model=model), Cores())._attempt(members)
    assert attempts == [(2, False), (2, True), (1, False), (1, False)]
    assert all("out of memory again" in str(member.error) for member in members)


def test_a_request_for_several_samples_steps_down_once(simulated, model, monkeypatch, caplog):
    def fail_every_other_call(*_):
        if next(calls) % 2 == 0:
            raise torch.OutOfMemoryError("no room")

    calls = count()
    monkeypatch.setattr(LoadedModel, "can_step_down", True)
    with start(model) as omni:
        omni._stage.pipeline.transformer.register_forward_pre_hook(fail_every_other_call)
        with pytest.raises(OmniError, match="out of memory again"):
            ask(omni, n=2, num_inference_steps=1)
    assert (next(calls), caplog.text.count("stepped down")) == (3, 1)


def test_a_library_that_cannot_allocate_steps_down_and_its_other_errors_do_not(simulated, model):
    errors = []

    def fail(*_):
        if errors:
            raise RuntimeError(errors.pop())

    with start(model) as omni:
        omni._stage.pipeline.transformer.blocks[-1].register_forward_pre_hook(fail)
        errors.append("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
        with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
            ask(omni)
        assert omni._stage.plan.offload.mode == "none"
        errors.append("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        _, notices = ask(omni)
        assert (omni._stage.plan.offload.mode, notices) == ("layer", ["stepped_down"])


def test_an_offload_that_the_user_chose_is_kept(simulated, model):
    with start(model, offload="module") as omni:
        calls, _ = in_the_way(omni, simulated)
        with pytest.raises(torch.OutOfMemoryError):
            ask(omni)
        assert calls == ["module"]


def test_weights_that_stop_fitting_as_they_load_are_offloaded(
    simulated, model, monkeypatch, caplog
):
    with start(model) as omni:
        expected, _ = ask(omni)

    def take_memory(*_, **__):
        simulated.capacity = min(simulated.capacity, simulated.used + 20 * MIB)

    monkeypatch.setattr(resident, "check_room", take_memory)
    with start(model) as omni:
        assert "stepped down" in caplog.text
        blocks = components(omni._stage.pipeline)["transformer"].blocks
        assert all(weight.is_cpu for weight in blocks.parameters())
        assert np.array_equal(ask(omni)[0], expected)
