"""Compares a pipeline whose weights are divided among ranks with the same one on one rank."""

import copy
import gc
from contextlib import closing
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from omni_core.api import Cores, Request
from omni_core.bench.diffusers_case import PROMPT
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.distributed import hsdp
from omni_core.integrations.routing import components
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.world import Mesh
from omni_core.runtime.stage_loading import open_stage
from omni_core.weights.offload.weight import weight_of
from support import error, vsa
from support.loaded import load

STILL = {"width": 48, "height": 32, "num_inference_steps": 2, "max_sequence_length": 16}
CLIP = STILL | {"width": 64, "num_frames": 5}  # Wan has 16 tokens, the fewest for `cpu.attention`.


def latents(model, options):
    """Serves one request, whose options may name a `lora`, and returns its last latents."""
    options = {"prompt": PROMPT, "output_type": "latent", **copy.deepcopy(options)}
    lora = {"lora": options.pop("lora")} if "lora" in options else {}
    model.pipeline.set_progress_bar_config(disable=True)
    with model.serving(Request(seed=0, options=lora)):
        output = model.pipeline(**options, generator=torch.Generator().manual_seed(0))
    return torch.cat([x.flatten().float() for x in tree_leaves(output) if torch.is_tensor(x)])


def against_one_rank(ranks, folder, requests, **settings):
    """Returns both models, and the largest error of the divided one over these requests."""
    alone, divided = load(folder, **settings), load(folder, ranks, **settings)
    errors = [error(latents(divided, options), latents(alone, options)) for options in requests]
    return alone, divided, max(errors)


def h3_against_one_rank(ranks, folder, encoder_ranks, **arguments):
    """Runs MiniMax-H3's encoder and denoiser as two stages, as its deploy files do.

    Returns the error of the latents, and what `explain` says of the two divided stages.
    """
    selector = open_platform("cpu")
    encoder, denoiser, _ = resolve_deployment(
        str(folder),
        "minimax-h3-stages",
        {"dtype": "float32", **arguments},
        selector.backend,
        kinds_of=lambda model, revision: ["diffusion"],
        device_count=None,
    ).stages

    def run(config, mesh, upstream, times):
        with mock.patch("omni_core.stages.diffusion.stage.join", return_value=mesh):
            stage = open_stage(config, selector, Cores(), None)
        chunks = []
        with closing(stage):
            for _ in range(times):
                request = Request(seed=1, prompt=PROMPT, options=vsa.CLIP, upstream=upstream)
                stage.run(request, chunks.append)
            return chunks[-1], "\n".join(stage.explain())

    def run_both(encoder_mesh, denoiser_mesh, times):
        encoded, about_encoder = run(encoder, encoder_mesh, None, 1)
        denoised, about_denoiser = run(denoiser, denoiser_mesh, [encoded], times)
        return denoised.tensors["latents"], about_encoder, about_denoiser

    expected, *_ = run_both(Mesh(), Mesh(), times=1)
    found, *explained = run_both(encoder_ranks, ranks, times=2)  # The second uses the AdaLN cache.
    return error(found, expected), *explained


def held_bytes(model):
    """The bytes of every storage behind a module's parameters, their bases and their shards.

    A base that is only mapped from the checkpoint takes no memory.
    """
    gc.collect()
    tensors = []
    for parameter in model.parameters():
        weight = weight_of(parameter)
        tensors += [parameter] if weight.from_file else [parameter, weight.base]
        if hasattr(weight.group, "_block"):
            state = weight.group._block._get_fsdp_state()._fsdp_param_group
            (flat,) = state.fsdp_params
            assert state._all_gather_result is None
            tensors += [flat.sharded_param.to_local(), *flat.all_gather_outputs]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def denoisers(model):
    return hsdp.denoisers_of(components(model.pipeline))


def share_held(alone, divided, name="transformer"):
    """What a rank holds of a component, over the size of all its parameters."""
    whole = sum(parameter.nbytes for parameter in getattr(alone.pipeline, name).parameters())
    return held_bytes(getattr(divided.pipeline, name)) / whole
