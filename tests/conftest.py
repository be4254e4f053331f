from functools import cache

import pytest
import torch

from support import models, pipelines, text
from support.cluster import cluster  # noqa: F401
from support.ranks import two_ranks  # noqa: F401
from support.runtime import deploy_file, on_ray, start  # noqa: F401


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny pipeline, saved as a user's is."""

    @cache
    def save(name, dtype=torch.float32):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(name)
        if name == "llama":
            return text.save_model(folder, name)
        make = getattr(models, f"{name}_pipeline", None) or getattr(pipelines, f"{name}_pipeline")
        make().to(dtype, silence_dtype_warnings=True).save_pretrained(folder)
        return folder

    return save
