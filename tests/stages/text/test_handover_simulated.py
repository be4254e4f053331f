"""A model that runs on both embedded engines, on the simulated accelerator."""

from contextlib import closing

import pytest

from support.causal_models import save_tiny
from support.text import text_stage

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("length", [None, 32768])
def test_two_engines_divide_an_accelerators_room(length, simulated, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 4096}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    sizes = {"original_max_position_embeddings": 4096, "max_position_embeddings": 2**17}
    save_tiny(tmp_path, "phi3", rope_parameters=rope, **sizes)
    simulated.capacity = 2**26
    keys = {"gpu_memory_utilization": 0.9, "max_num_batched_tokens": 64, "max_model_len": length}
    with closing(text_stage(tmp_path, simulated.selector.backend.name, **keys)) as stage:
        engines = stage.engine.paged, stage.engine.unpaged
        assert sum(each.effective()["kv_cache_memory_bytes"] for each in engines) < 0.9 * 2**26
        assert stage.effective()["max_model_len"] >= (length or 16384)
