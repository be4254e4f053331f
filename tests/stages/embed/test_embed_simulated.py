"""An embed stage on the simulated accelerator, where a tensor in the wrong place is an error."""

import numpy as np
import pytest

from omni_core import Omni
from support.embedding_models import tiny_encoder

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]

TEXTS = ["A cat.", "Is it raining?", "Hi"]


def test_padded_groups_give_the_cpus_vectors_and_sleep_frees_the_device(simulated, tmp_path):
    folder = tiny_encoder(tmp_path)
    with Omni(folder, platform="cpu") as omni:
        expected = omni.generate(texts=TEXTS)[0].embeddings
    with Omni(folder, dtype="float32") as omni:
        assert omni._stage.effective()["device"] != "cpu"
        np.testing.assert_allclose(omni.generate(texts=TEXTS)[0].embeddings, expected, atol=1e-4)
        used_awake = simulated.used
        omni.sleep(level=1)
        assert simulated.used < used_awake
        omni.wake_up()
        np.testing.assert_allclose(omni.generate(texts=TEXTS)[0].embeddings, expected, atol=1e-4)
