"""What a family states about a pipeline wins over what is found in the pipeline's source text."""

import inspect
from dataclasses import fields

import diffusers
import pytest
from PIL import Image

from omni_core.api import InputError, Request
from omni_core.families.stable_diffusion import seeded as stable_diffusion_seeded
from omni_core.internals import pipeline_source, pipeline_traits
from omni_core.internals.pipeline_traits import PipelineTraits, declared_traits
from omni_core.stages.diffusion.arguments import pipeline_call
from omni_core.stages.diffusion.schedulers import make_scheduler

SEARCHES = {
    # A decision, a pipeline whose source decides it, what the search finds, and another answer.
    "default_sizes": ("CogVideoXPipeline", {}, {"width": 64}),
    "has_default_size": ("FluxPipeline", True, False),
    "trained_sizes": ("FluxPipeline", (), [(64, 32)]),
    "combines_pictures": ("QwenImageEditPlusPipeline", True, False),
    "swaps_sides": ("KandinskyV22Img2ImgPipeline", True, False),
    "stretches_input": ("StableDiffusionImg2ImgPipeline", True, False),
    "masks_first_frame": ("LTXImageToVideoPipeline", True, False),
    "max_sequence_length": ("FluxPipeline", 512, 77),
    "slices_embeddings": ("QwenImagePipeline", True, False),
    "slices_multi_image_embeddings": ("FluxPipeline", False, True),
    "slices_token_ids": ("LongCatImagePipeline", True, False),
    "batches_guidance": ("StableDiffusionPipeline", True, False),
    "uses_true_cfg_scale": ("FluxPipeline", True, False),
    "scheduler_calls": ("DDPMPipeline", {"set_timesteps": set(), "step": {"generator"}}, {}),
    "decodes_whole_video": ("FluxPipeline", False, True),
    "supports_bfloat16": ("DDPMPipeline", False, True),
}


@pytest.fixture
def declare(monkeypatch):
    """Adds records to the installed families' table."""
    table = dict(pipeline_traits.family_table("pipeline_traits"))
    monkeypatch.setattr(pipeline_traits, "family_table", lambda name: table)
    return table.update


@pytest.mark.parametrize("name", SEARCHES)
def test_a_declared_trait_wins_over_the_search(declare, name):
    class_name, searched, declared = SEARCHES[name]
    decide, pipeline_class = getattr(pipeline_source, name), getattr(diffusers, class_name)
    assert decide(pipeline_class) == searched
    declare({class_name: PipelineTraits(**{name: declared})})
    assert decide(pipeline_class) == declared


def test_every_search_has_a_field_and_a_test():
    searches = {
        name
        for name, function in inspect.getmembers(pipeline_source, inspect.isfunction)
        if hasattr(function, "__wrapped__") and function.__module__ == pipeline_source.__name__
    }
    assert searches == SEARCHES.keys()
    assert searches <= {field.name for field in fields(PipelineTraits)}


def test_records_merge_and_the_longer_pattern_wins(declare):
    declare(
        {
            "AcmeEditPipeline": PipelineTraits(guidance_off_scale=0),
            "Acme.*": PipelineTraits(guidance_off_scale=2, combines_pictures=True),
            "Acme": PipelineTraits(stretches_input=True),
        }
    )
    merged = declared_traits(type("AcmeEditPipeline", (), {}))
    assert merged == PipelineTraits(guidance_off_scale=0, combines_pictures=True)


def test_a_pipeline_without_readable_source_gets_the_plain_answers():
    pipeline_class = type("Compiled", (), {"__call__": len})
    assert pipeline_source.scheduler_calls(pipeline_class) == {}
    assert pipeline_source.supports_bfloat16(pipeline_class)
    assert not pipeline_source.combines_pictures(pipeline_class)


def test_declared_traits_change_how_a_request_is_prepared(declare):
    pipeline = diffusers.AutoPipelineForImage2Image.from_pipe(stable_diffusion_seeded.sdxl(1))
    request = Request(seed=0, prompt="a cat", input=Image.new("RGB", (96, 64)))
    assert pipeline_call(pipeline, request).arguments["image"].size == (96, 64)
    make_scheduler(pipeline, pipeline.scheduler, "ddim", 2)

    traits = PipelineTraits(trained_sizes=[(48, 32), (32, 48)], scheduler_calls={"step": ["zeal"]})
    declare({type(pipeline).__name__: traits})
    assert pipeline_call(pipeline, request).arguments["image"].size == (48, 32)
    with pytest.raises(InputError, match="passes it zeal"):
        make_scheduler(pipeline, pipeline.scheduler, "ddim", 2)
