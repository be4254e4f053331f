from functools import cache

import diffusers
import pytest

from omni_core.families.minimax_h3 import seeded as h3_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.testing.seeded import save_pipeline
from support.ranks import World


@pytest.fixture(scope="package")
def seeded(tmp_path_factory):
    """The folder of a family's seeded pipeline, given its builder. Its heads divide by two."""
    return cache(lambda build: save_pipeline(build, tmp_path_factory.mktemp("seeded"), size=2))


@pytest.fixture(scope="package")
def deep_wan(seeded):
    """A Wan that has most of its weights in its blocks, as real models do."""

    def build(size):
        pipeline = wan_seeded.text_to_video(size)
        config = {**pipeline.transformer.config, "num_layers": 12, "freq_dim": 16}
        pipeline.transformer = diffusers.WanTransformer3DModel.from_config(config)
        return pipeline

    return seeded(build)


@pytest.fixture(scope="package")
def sparse_h3(tmp_path_factory):
    """MiniMax-H3's folder, and the arguments that add FastH3's VSA and offload the AdaLN layers."""
    folder = h3_seeded.save(tmp_path_factory.mktemp("h3"), references=False)
    tensors = h3_seeded.adapter_tensors(folder) | h3_seeded.gate_tensors(folder)
    adapter = h3_seeded.save_adapter(tmp_path_factory.mktemp("vsa") / "a.safetensors", tensors)
    return folder, {"lora": str(adapter), "minimax_h3_adaln_offload": True}


@pytest.fixture(scope="package")
def four_ranks(tmp_path_factory):
    yield (world := World(4, tmp_path_factory.mktemp("ranks")))
    world.close()
