from functools import cache

import pytest
import torch

from support import models


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny pipeline, saved as a user's is."""

    @cache
    def save(name):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(name)
        getattr(models, f"{name}_pipeline")().save_pretrained(folder)
        return folder

    return save
