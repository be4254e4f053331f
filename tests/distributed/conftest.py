from functools import cache

import diffusers
import pytest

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
def four_ranks(tmp_path_factory):
    yield (world := World(4, tmp_path_factory.mktemp("ranks")))
    world.close()
